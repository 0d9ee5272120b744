// Headings, badges, definition lists, tables and pagination.

import { createButton, h, isolateText } from "../dom.js";
import { formatMetadataValue } from "../formatting.js";
import { loadRegion } from "./states.js";

export const renderHeading = (title, subtitle, ...actions) =>
  h(
    "header.heading",
    null,
    h("div", null, h("h1", { tabindex: -1 }, title), h("p", null, subtitle)),
    h("div.actions", null, actions),
  );

/** Renders a badge. `tone` is good, bad, warn, match or neutral. */
export const renderBadge = (text, tone = "neutral") => h(`span.badge.${tone}`, null, text);

export const renderCard = (title, ...content) => h("section.card", null, h("h2", null, title), content);

export const renderDefinitionList = (pairs) =>
  h(
    "dl.facts",
    null,
    pairs.filter(Boolean).map(([name, value]) => h("div", null, h("dt", null, name), h("dd", null, value))),
  );

/** Renders all of a subject's metadata. It is never clipped, because it may hold a warning. */
export const renderMetadataLine = (metadata) =>
  h(
    "span.details",
    null,
    Object.entries(metadata).map(([name, value]) =>
      h("span.detail", null, h("bdi.muted", null, name), "\u00a0", isolateText(formatMetadataValue(value)), " "),
    ),
  );

export const renderPlaceholder = (text = "—") => h("span.muted", null, text);

/** Renders a table. `columns` maps each title to a function that renders a row's cell. */
export function renderTable(columns, rows) {
  const columnEntries = Object.entries(columns);
  return h(
    "div.table",
    null,
    h(
      "table",
      null,
      h(
        "thead",
        null,
        h(
          "tr",
          null,
          columnEntries.map(([title]) => h("th", { scope: "col" }, title)),
        ),
      ),
      h(
        "tbody",
        null,
        rows.map((row) =>
          h(
            "tr",
            null,
            columnEntries.map(([title, renderCell]) => h("td", { "data-title": title }, renderCell(row))),
          ),
        ),
      ),
    ),
  );
}

/**
 * Creates a paginated list. `fetchPage(pageToken, signal)` resolves to `[rows, nextToken]`, and
 * `renderRows(rows)` returns their elements.
 */
export function createPagedList(fetchPage, renderRows) {
  const element = h("div.paged", { tabindex: -1 });
  let pageTokens = [0];

  async function buildPage(signal) {
    let [rows, nextToken] = await fetchPage(pageTokens.at(-1), signal);
    // A search may return an empty page before its last one.
    while (!rows.length && nextToken) [rows, nextToken] = await fetchPage(nextToken, signal);
    if (!rows.length && pageTokens.length > 1) {
      pageTokens = pageTokens.slice(0, -1); // The last page's rows were erased.
      return buildPage(signal);
    }
    const createPagerButton = (label, targetTokens, isEnabled) =>
      createButton(
        label,
        async () => {
          pageTokens = targetTokens;
          await loadRegion(element, buildPage);
          const enabledButtons = [...element.querySelectorAll(".pager button:enabled")];
          (enabledButtons.find((button) => button.textContent === label) ?? element).focus();
        },
        "plain",
        { disabled: !isEnabled, "data-key": label },
      );
    const isFirstPage = pageTokens.length === 1;
    return [
      renderRows(rows),
      (nextToken || !isFirstPage) &&
        h(
          "nav.pager",
          { "aria-label": "Pages" },
          createPagerButton("Previous page", pageTokens.slice(0, -1), !isFirstPage),
          h("span.muted", null, `Page ${pageTokens.length}`),
          createPagerButton("Next page", [...pageTokens, nextToken], nextToken),
        ),
    ];
  }

  const reload = () => loadRegion(element, buildPage, { keepsContent: true });
  function restart() {
    pageTokens = [0];
    return loadRegion(element, buildPage);
  }
  return { element, reload, restart };
}
