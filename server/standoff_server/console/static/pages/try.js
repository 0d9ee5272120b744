// The Try page: 1:N identification of one photo, or 1:1 verification of two.

import { callApi, encodePath } from "../api.js";
import { createDropZone, createField, createSelect } from "../components/forms.js";
import { renderDefinitionList, renderHeading, renderMetadataLine, renderTable } from "../components/layout.js";
import { isClip, loadPreview } from "../components/photos.js";
import { loadRegion, renderEmptyState } from "../components/states.js";
import { createButton, h, isolateText, setChildren, toJpegDataUrl } from "../dom.js";
import {
  EXTRAPOLATION_NOTICE,
  describeFalseMatchProbability,
  formatModality,
  formatOdds,
  formatSentence,
  replaceApiTerms,
} from "../formatting.js";

const MODALITIES = ["face", "thermal", "polarimetric", "body"];
const CAMERA = "console";
const MAX_IMAGE_HEIGHT_DVH = 55;

function renderBox({ box: [x, y, width, height], decision }, faceNumber, imageSize) {
  const box = h(`div.box.${decision}`, null, faceNumber && h("span", null, faceNumber));
  const toWidthPercent = (length) => `${(100 * length) / imageSize.width}%`;
  const toHeightPercent = (length) => `${(100 * length) / imageSize.height}%`;
  Object.assign(box.style, {
    left: toWidthPercent(x),
    top: toHeightPercent(y),
    width: toWidthPercent(width),
    height: toHeightPercent(height),
  });
  return box;
}

/** Renders `file` with a numbered bounding box for each result. */
function renderAnnotatedImage(file, results, caption) {
  const frame = h("div.annotated");
  loadPreview(file, caption).then(
    ({ image, ...size }) => {
      frame.style.maxWidth = `${(MAX_IMAGE_HEIGHT_DVH * size.width) / size.height}dvh`;
      setChildren(
        frame,
        image,
        results.map((result, index) => renderBox(result, results.length > 1 && index + 1, size)),
      );
    },
    () => setChildren(frame, h("p", null, "This file cannot be shown.")),
  );
  return h("figure", null, h("figcaption", null, h("strong", null, caption), isolateText(file.name)), frame);
}

/** Renders a decision. Only a match gets the match color and a subject ID. */
function renderDecision(result, { match, unknown }, faceNumber) {
  const [title, explanation] = {
    match,
    unknown,
    undecided: ["Undecided", `This is not a match. ${result.reason && formatSentence(replaceApiTerms(result.reason))}`],
  }[result.decision];
  return h(
    `div.decision.${result.decision}`,
    null,
    h("h2", null, faceNumber && h("span.number", null, faceNumber), title),
    h("p", null, explanation),
  );
}

const describeProbability = (result) => [
  describeFalseMatchProbability(result),
  result.extrapolated && ` ${EXTRAPOLATION_NOTICE}`,
];

const listQualityEntries = ({ quality }, targetRate) => [
  ["Size", `${Math.round(quality.size)} px`],
  ["Quality", quality.overall.toFixed(2)],
  ["False matches accepted", formatOdds(targetRate)],
];

function renderIdentification(result, faceNumber) {
  const { match, candidates } = result;
  const labels = {
    match: match && [["Match: ", isolateText(match.subject_id)], describeProbability(match)],
    unknown: ["Unknown", "Nobody in the gallery scores well enough to be named."],
  };
  const candidateTable = renderTable(
    {
      Candidate: (candidate) =>
        h(
          "span.candidate",
          null,
          candidate.crop && h("img", { src: toJpegDataUrl(candidate.crop), alt: "" }),
          isolateText(candidate.subject_id),
        ),
      Score: (candidate) => candidate.score.toFixed(3),
      "A stranger's chance": (candidate) => formatOdds(candidate.false_match_probability),
    },
    candidates,
  );
  return h(
    "section.card.stack",
    null,
    renderDecision(result, labels, faceNumber),
    match && renderMetadataLine(match.metadata),
    renderDefinitionList(listQualityEntries(result, result.fpir)),
    candidates.length > 0 &&
      h(
        "details",
        { open: Boolean(match) && !faceNumber },
        h("summary", null, match ? "Candidates" : "Nearest candidates, none of them a match"),
        candidateTable,
      ),
  );
}

export function renderTryPage({ gallery, hasRole }) {
  const modalitySelect = createSelect(MODALITIES.map((modality) => [modality, formatModality(modality)]));
  const resultRegion = h(
    "div",
    { "aria-live": "polite" },
    renderEmptyState("No photo yet", "One photo is searched for in the gallery. Two are compared with each other."),
  );
  let files = [];

  async function identifyProbe(signal) {
    const everyFace = ["face", "thermal"].includes(modalitySelect.value) && !isClip(files[0]);
    const form = { modality: modalitySelect.value, camera: CAMERA, include_crops: hasRole("export") };
    form[modalitySelect.value === "polarimetric" ? "plane" : "image"] = files;
    const route = encodePath`/galleries/${gallery.name}/${everyFace ? "identify-all" : "identify"}`;
    const results = [await callApi("POST", route, { form, signal })].flat();
    return h(
      "div.trial",
      null,
      renderAnnotatedImage(files[0], results, "Probe"),
      h(
        "div.stack",
        null,
        results.map((result, index) => renderIdentification(result, results.length > 1 && index + 1)),
        !results.length &&
          renderEmptyState("Nobody was found", "Try a larger or clearer photo, or another kind of photo."),
      ),
    );
  }

  async function verifyPair(signal) {
    const form = { modality: modalitySelect.value, camera: CAMERA, reference: files[1] };
    form[modalitySelect.value === "polarimetric" ? "plane" : "image"] = files[0];
    const result = await callApi("POST", "/verify", { form, signal });
    const labels = {
      match: ["Match", describeProbability(result)],
      unknown: ["No match", "The two are not alike enough to be called one person."],
    };
    return h(
      "div.trial",
      null,
      h(
        "div.pictures",
        null,
        renderAnnotatedImage(files[0], [result], "Probe"),
        renderAnnotatedImage(files[1], [], "Reference"),
      ),
      h(
        "section.card.stack",
        null,
        renderDecision(result, labels),
        renderDefinitionList([["Score", result.score.toFixed(3)], ...listQualityEntries(result, result.fmr)]),
      ),
    );
  }

  async function matchFiles(signal) {
    if (files.length === 2) return verifyPair(signal);
    if (files.length === 1 || modalitySelect.value === "polarimetric") return identifyProbe(signal);
    return renderEmptyState("Too many photos", "Drop one to search the gallery, or two to compare them.");
  }

  // The browser chooses the order of dropped files, which matters: the reference must be a visible-light photo.
  const swapButton = createButton("Swap the two", () => {
    files.reverse();
    updateResults();
  });
  function updateResults() {
    swapButton.hidden = files.length !== 2;
    if (files.length) loadRegion(resultRegion, matchFiles, { label: "Matching…" });
  }
  updateResults();
  modalitySelect.addEventListener("change", updateResults);
  const hint = "Of two, the second is the visible reference. Three or four are polarimetric planes, in order of name.";
  const zone = createDropZone("Drop a photo or two, or choose files", hint, (droppedFiles) => {
    const compareByName = (a, b) => a.name.localeCompare(b.name, "en", { numeric: true });
    files = droppedFiles.length > 2 ? droppedFiles.sort(compareByName) : droppedFiles;
    updateResults();
  });
  const subtitle = gallery.review_seconds
    ? "Each try is audited, and a match is kept for review"
    : "Each try is audited, and no photo is kept";
  return [renderHeading("Try", subtitle, swapButton, createField("Kind of photo", modalitySelect)), zone, resultRegion];
}
