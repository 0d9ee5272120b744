// The Audit page: the log, newest first, and the status of its hash chain.

import { LONG_TIMEOUT_MILLISECONDS, callApi, getResource } from "../api.js";
import { openDialog } from "../components/dialogs.js";
import { createField, createFilterBar, createInput, createSelect } from "../components/forms.js";
import {
  createPagedList,
  renderBadge,
  renderDefinitionList,
  renderHeading,
  renderPlaceholder,
  renderTable,
} from "../components/layout.js";
import { loadRegion, renderBanner, renderEmptyState } from "../components/states.js";
import { createButton, h, isolateText, setChildren } from "../dom.js";
import { capitalize, formatCount, formatDateTime, formatPlural, getDayRange } from "../formatting.js";

// Verifying a longer log takes seconds, so it runs only on request.
const MAX_AUTO_VERIFIED_ENTRIES = 20000;
const ACTIONS = [
  "Identify",
  "IdentifyMany",
  "IdentifyStream",
  "Verify",
  "Watch",
  "Enroll",
  "GetReview",
  "DecideReview",
  "GetPhoto",
  "UpdateSubject",
  "DeletePhoto",
  "DeleteSubject",
  "ExportTemplates",
  "Expire",
  "CreateKey",
  "RevokeKey",
  "SignIn",
  "UpdateGallery",
  "DeleteGallery",
];
const LABEL_BY_INVOLVEMENT = {
  matched: "was matched",
  candidate: "was a candidate, not the match",
  compared: "was compared, and did not match",
  crop: "had their photo shown",
  resembled: "resembled someone being enrolled",
  reviewed: "had a match reviewed",
  read: "had their record read",
};

const renderOptionalText = (text) => (text ? isolateText(text) : renderPlaceholder());

const isTraced = (entry) => Object.keys(entry.traced).length > 0;

/** Renders the outcome. In a person's trace, a match is highlighted only if it is theirs. */
function renderOutcomeBadge(entry) {
  const { outcome } = entry;
  if (outcome === outcome.toUpperCase()) return renderBadge(outcome, "bad"); // a reason code
  if (!outcome.split(" ").includes("match")) return renderBadge(outcome);
  const isOthersMatch = isTraced(entry) && entry.involved.matched && !entry.traced.matched;
  return isOthersMatch ? renderBadge("someone else matched") : renderBadge(outcome, "match");
}

const describeTracedPerson = ({ traced }) =>
  Object.keys(traced)
    .map((relation) => LABEL_BY_INVOLVEMENT[relation] ?? (relation ? `was ${relation}` : "was concerned"))
    .join(", ");

const listInvolvedSubjects = (entry) =>
  Object.keys(entry.involved).length ? Object.entries(entry.involved) : [["concerned", entry.pseudonyms]];

const summarizeSubjects = (entry) =>
  listInvolvedSubjects(entry)
    .filter(([, pseudonyms]) => pseudonyms.length)
    .map(([relation, pseudonyms]) => `${relation}\u00a0${formatCount(pseudonyms.length)}`)
    .join(", ");

/** Opens an entry's details. Resolves to a pseudonym if the user chooses one to trace. */
const openEntry = (entry) =>
  openDialog(`Entry ${formatCount(entry.sequence)}`, (dialog) => {
    const renderPseudonym = (pseudonym) =>
      createButton(h("code", null, pseudonym), () => dialog.close(pseudonym), "link");
    return h(
      "div.rows",
      null,
      renderDefinitionList([
        ["Time", formatDateTime(entry.time)],
        ["Action", entry.action],
        entry.detail && ["Detail", isolateText(entry.detail)],
        ["Outcome", renderOutcomeBadge(entry)],
        entry.calls > 1 && ["Calls", formatCount(entry.calls)],
        ["Key", renderOptionalText(entry.key)],
        ["Gallery", renderOptionalText(entry.gallery)],
        ["Camera", renderOptionalText(entry.camera)],
        ["Purpose", renderOptionalText(entry.purpose)],
        ...listInvolvedSubjects(entry).map(
          ([relation, pseudonyms]) =>
            pseudonyms.length && [capitalize(relation), h("div.buttons", null, pseudonyms.map(renderPseudonym))],
        ),
        ["Request", h("code", null, entry.request_id)],
        ["Hash", h("code", null, entry.hash)],
      ]),
    );
  });

const getSlowResource = (route, query, signal) =>
  callApi("GET", route, { query, signal, timeout: LONG_TIMEOUT_MILLISECONDS });

async function loadChainStatus(signal) {
  const { intact, entries, archived, head, broken_at: brokenAt } = await getSlowResource("/audit/verify", {}, signal);
  if (!intact)
    return renderBanner("bad", `The chain is broken: entry ${formatCount(brokenAt)} is missing or was altered.`);
  return renderBanner("good", [
    `The chain is intact: ${formatPlural(entries, "entry", "entries")}.`,
    archived > 0 && ` The oldest ${formatCount(archived)} are in archives, and were not checked.`,
    h("small", null, "Keep its head elsewhere, to notice a rewritten log: ", h("code", null, head)),
  ]);
}

function formatGalleryOption({ name, deleted, deleted_at: deletedAt }) {
  return deleted ? `${name} (erased${deletedAt ? ` ${formatDateTime(deletedAt)}` : ""})` : name;
}

/** Returns the table's columns. A person's trace says how they were involved, in place of the counts of people. */
const getColumns = (entries, onOpen) => ({
  Entry: (entry) => createButton(formatCount(entry.sequence), () => onOpen(entry), "link"),
  Time: (entry) => h("time", null, formatDateTime(entry.time)),
  Action: (entry) => [
    h("span.whole", null, entry.action),
    entry.detail && h("small.remark", null, isolateText(entry.detail)),
  ],
  Outcome: renderOutcomeBadge,
  Key: (entry) => renderOptionalText(entry.key),
  Gallery: (entry) => renderOptionalText(entry.gallery),
  Camera: (entry) => renderOptionalText(entry.camera),
  ...(entries.some(isTraced)
    ? { "This person": (entry) => capitalize(describeTracedPerson(entry)) }
    : { People: (entry) => renderOptionalText(summarizeSubjects(entry)) }),
});

export async function renderAuditPage({ key, gallery: currentGallery, signal: pageSignal }) {
  const hasAllGalleries = !key.galleries.length;
  const galleries = await getResource("/audit/galleries", {}, pageSignal);
  const currentIndex = galleries.findIndex(({ name, deleted }) => name === currentGallery?.name && !deleted);
  const gallerySelect = createSelect(
    [...(hasAllGalleries ? [["", "Any"]] : []), ...galleries.map((item, index) => [index, formatGalleryOption(item)])],
    hasAllGalleries ? "" : currentIndex,
  );
  const textInputs = Object.fromEntries(
    ["subject_id", "pseudonym", "key", "action", "outcome", "camera"].map((name) => [
      name,
      createInput({ type: "search", list: name === "action" && "actions" }),
    ]),
  );
  const [day, endTimeInput] = [createInput({ type: "date" }), createInput({ type: "time", disabled: true })];
  day.addEventListener("input", () => (endTimeInput.disabled = !day.value));
  const chainRegion = h("div");
  const verifyChain = () => loadRegion(chainRegion, loadChainStatus, { label: "Checking the chain…" });

  function buildFilters() {
    const filters = Object.fromEntries(Object.entries(textInputs).map(([name, input]) => [name, input.value.trim()]));
    // A subject ID is unique only within a gallery, so default to the current one.
    if (filters.subject_id && !gallerySelect.value && currentIndex >= 0) gallerySelect.value = currentIndex;
    const gallery = galleries[gallerySelect.value];
    return {
      ...filters,
      gallery: gallery?.name,
      gallery_generation: gallery?.generation,
      partial_match: true,
      ...getDayRange(day.value, endTimeInput.value),
    };
  }

  async function fetchPage(pageToken, signal) {
    const paging = { newest_first: true, page_token: pageToken, page_size: 50 };
    const page = await getSlowResource("/audit", { ...buildFilters(), ...paging }, signal).catch((error) => {
      if (error.reason !== "SUBJECT_NOT_FOUND") throw error;
      return { entries: [], next_page_token: 0 };
    });
    if (hasAllGalleries && !chainRegion.hasChildNodes()) {
      if (page.entries[0]?.sequence > MAX_AUTO_VERIFIED_ENTRIES) {
        const message = "The chain has not been checked. A log of this length takes a while.";
        setChildren(chainRegion, renderBanner("neutral", message));
      } else {
        verifyChain();
      }
    }
    return [page.entries, page.next_page_token];
  }

  /** Opens `entry`. If the user chooses a pseudonym there, the other text filters give way to that person's trace. */
  async function showEntry(entry) {
    const pseudonym = await openEntry(entry);
    if (!pseudonym) return;
    for (const input of [...Object.values(textInputs), day]) input.value = "";
    textInputs.pseudonym.value = pseudonym;
    list.restart();
  }

  const list = createPagedList(fetchPage, (entries) =>
    entries.length
      ? renderTable(getColumns(entries, showEntry), entries)
      : renderEmptyState("No entries", "None fits these filters. An erased person is found only by their pseudonym."),
  );
  list.restart();
  return [
    renderHeading(
      "Audit",
      "Every call, newest first. People appear only as pseudonyms.",
      hasAllGalleries && createButton("Check the chain", verifyChain),
    ),
    chainRegion,
    createFilterBar(
      list.restart,
      createField("In gallery", gallerySelect),
      createField("Person's id", textInputs.subject_id),
      createField("Pseudonym", textInputs.pseudonym),
      createField("Key", textInputs.key),
      createField("Action", textInputs.action),
      createField("Outcome", textInputs.outcome),
      createField("Camera", textInputs.camera),
      createField("Day", day),
      createField("Before", endTimeInput),
    ),
    h(
      "datalist",
      { id: "actions" },
      ACTIONS.map((value) => h("option", { value })),
    ),
    list.element,
  ];
}
