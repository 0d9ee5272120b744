// Loading, empty and error states of a page region, and notices.

import { pollUntilAborted } from "../api.js";
import { createButton, h, setChildren } from "../dom.js";
import { describeError } from "../formatting.js";

const NOTICE_MILLISECONDS = 5000;

export const renderLoading = (label = "Loading…") =>
  h("div.state.loading", { role: "progressbar", "aria-label": label }, h("span.spinner"), label);

export const renderEmptyState = (title, ...hint) => h("div.state", null, h("h2", null, title), h("p", null, hint));

const ROLE_BY_TONE = { bad: "alert", warn: "alert" };

/** Renders a message with optional buttons. `tone` is good, bad, warn or neutral. */
export const renderBanner = (tone, message, ...actions) =>
  h(`div.banner.${tone}`, { role: ROLE_BY_TONE[tone] }, h("p", null, message), actions);

export const renderError = (error, retry) =>
  renderBanner(
    "bad",
    [describeError(error), error.requestId && h("small", null, `Reference ${error.requestId}`)],
    retry && createButton("Try again", retry),
  );

const controllerByRegion = new WeakMap();

/**
 * Fills `region` with the result of `buildContent(signal)`, cancelling any earlier load of that region. Meanwhile it
 * shows a spinner with `label`, or with `keepsContent`, its previous content.
 */
export async function loadRegion(region, buildContent, { label, keepsContent } = {}) {
  controllerByRegion.get(region)?.abort();
  const controller = new AbortController();
  controllerByRegion.set(region, controller);
  if (!keepsContent) setChildren(region, renderLoading(label));
  const content = await buildContent(controller.signal).catch(
    (error) => !controller.signal.aborted && renderError(error, () => loadRegion(region, buildContent, { label })),
  );
  if (!controller.signal.aborted) setChildren(region, content);
}

/** Polls `refresh` until `signal` aborts. Returns an element that shows a warning for as long as it fails. */
export function pollWithWarning(milliseconds, signal, refresh) {
  const region = h("div");
  pollUntilAborted(milliseconds, signal, async () => {
    try {
      await refresh();
      setChildren(region);
    } catch (error) {
      if (signal.aborted) return;
      const message = `This screen is not up to date. ${describeError(error)}`;
      if (region.textContent !== message) setChildren(region, renderBanner("bad", message));
    }
  });
  return region;
}

/** Shows `message` for a few seconds, in place of the previous one. Use it only for what the user can afford to miss. */
export function showNotice(...message) {
  const notice = h("p", null, message);
  setChildren(document.getElementById("notice"), notice);
  setTimeout(() => notice.remove(), NOTICE_MILLISECONDS);
}

/** Adds and returns a banner that stays until removed. A neutral one floats; others take space above the page. */
export function createAlert(tone, ...content) {
  const alert = h(`div.banner.${tone}`, { role: ROLE_BY_TONE[tone] ?? "status" }, content);
  document.getElementById(tone === "neutral" ? "pending" : "alerts").prepend(alert);
  return alert;
}

/** Shows `message` until the user dismisses it, and returns its element. */
export function showWarning(...message) {
  const alert = createAlert(
    "warn",
    h("p", null, message),
    createButton("Dismiss", () => alert.remove()),
  );
  return alert;
}
