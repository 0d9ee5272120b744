// The Status page: camera health, loaded models, server load, and the reviewers' rejection rate.

import { encodePath, getResource } from "../api.js";
import { renderCameraName } from "../components/comparison.js";
import { confirmAction } from "../components/forms.js";
import { renderBadge, renderCard, renderHeading, renderPlaceholder, renderTable } from "../components/layout.js";
import { pollWithWarning, renderLoading } from "../components/states.js";
import { createButton, h, isolateText, setChildren } from "../dom.js";
import {
  capitalize,
  formatCount,
  formatIdentifier,
  formatModality,
  formatPercent,
  formatPlural,
  formatRecentTime,
  replaceApiTerms,
} from "../formatting.js";

const POLL_MILLISECONDS = 3000;
const BADGE_BY_CAMERA_STATE = {
  up: ["Working", "good"],
  down: ["Down", "bad"],
  overloaded: ["Overloaded", "warn"],
  frozen: ["Frozen", "bad"],
  dark: ["Too dark or covered", "bad"],
};

const renderTile = (name, value, detail) =>
  h("div.card.tile", null, h("h2", null, name), h("strong", null, value), h("small", null, detail));

const formatRejectionRate = ({ confirmed, rejected }) =>
  confirmed + rejected ? formatPercent(rejected, confirmed + rejected) : "—";

const renderTableOrMessage = (emptyMessage, columns, rows) =>
  rows.length ? renderTable(columns, rows) : h("p.muted", null, emptyMessage);

function renderRateBasis(info, modality) {
  const staleReason = info.stale_calibrations[modality];
  return [
    capitalize(replaceApiTerms(info.rate_bases[modality])),
    staleReason && h("span.remark", null, renderBadge("Stale calibration", "bad"), " ", replaceApiTerms(staleReason)),
  ];
}

const confirmCameraRemoval = ({ gallery, camera }) =>
  confirmAction(
    {
      title: "Remove this camera?",
      warning: [isolateText(camera), " is no longer shown as down. It returns if it is watched again."],
      action: "Remove camera",
    },
    (write) => write("DELETE", encodePath`/galleries/${gallery}/cameras/${camera}`),
  );

const renderRemoveButton = (row) =>
  row.state === "down"
    ? createButton("Remove", () => confirmCameraRemoval(row), "caution", {
        "data-key": `${row.gallery}\t${row.camera}`,
      })
    : renderPlaceholder();

const getCameraColumns = (canRemove) => ({
  Camera: (row) => isolateText(row.camera),
  Gallery: (row) => isolateText(row.gallery),
  Health: (row) => [
    renderBadge(...(BADGE_BY_CAMERA_STATE[row.state] ?? [formatIdentifier(row.state)])),
    row.state_detail && h("small.remark", null, isolateText(row.state_detail)),
  ],
  "Last picture": (row) => (row.last_frame_at ? formatRecentTime(row.last_frame_at) : renderPlaceholder("Never")),
  ...(canRemove && { Actions: renderRemoveButton }),
});

function renderStatus(info, status, reviews, canRemoveCameras) {
  const faultyCameras = status.cameras.filter((camera) => camera.state !== "up");
  const workingCameras = status.cameras.filter((camera) => camera.state === "up");
  return [
    h(
      "div.tiles",
      null,
      renderTile(
        "Device",
        info.device.toUpperCase(),
        `Index on ${info.index_device.toUpperCase()} · version ${info.version}`,
      ),
      renderTile(
        "Load",
        `${formatCount(status.calls)} of ${formatCount(status.call_limit)}`,
        `calls, on ${formatPlural(status.workers, "worker")}`,
      ),
      renderTile(
        "Cameras",
        `${formatCount(workingCameras.length)} of ${formatCount(status.cameras.length)}`,
        "are working",
      ),
      reviews &&
        renderTile(
          "Rejected by reviewers",
          formatRejectionRate(reviews),
          `${formatCount(reviews.rejected)} of ${formatPlural(reviews.confirmed + reviews.rejected, "kept verdict")}`,
        ),
    ),
    renderCard(
      "Cameras",
      renderTableOrMessage(
        ["None. ", h("code", null, "standoff watch"), " connects one."],
        getCameraColumns(canRemoveCameras),
        [...faultyCameras, ...workingCameras],
      ),
    ),
    reviews &&
      renderCard(
        "Kept matches by camera",
        renderTableOrMessage(
          "None are kept.",
          {
            Camera: (row) => renderCameraName(row.camera),
            Gallery: (row) => isolateText(row.gallery),
            "Last match": (row) => formatRecentTime(row.last_match_at),
            Waiting: (row) => formatCount(row.waiting),
            Confirmed: (row) => formatCount(row.confirmed),
            Rejected: (row) => formatCount(row.rejected),
            "Share rejected": formatRejectionRate,
          },
          reviews.cameras,
        ),
      ),
    renderCard(
      "What the false-match rates rest on",
      renderTable(
        {
          "Kind of photo": formatModality,
          Basis: (modality) => h("span.details", null, renderRateBasis(info, modality)),
          "Template space": (modality) => h("code", null, info.spaces[modality] ?? renderPlaceholder()),
        },
        Object.keys(info.spaces),
      ),
    ),
    renderCard(
      "Models in use",
      renderTable(
        {
          Role: (model) => formatIdentifier(model.role),
          File: (model) => model.file,
          "Runs on": (model) => model.provider.replace("ExecutionProvider", ""),
          Precision: (model) => model.precision,
        },
        info.models,
      ),
    ),
  ];
}

export function renderStatusPage({ hasRole, signal }) {
  const body = h("div.stack", null, renderLoading());
  let [info, lastStateJson] = [null, ""];
  async function refreshStatus() {
    // Send the requests sequentially, so that the reported load does not count this page's other requests.
    const state = [
      (info ??= await getResource("/info", {}, signal)), // once, because it waits for a free worker
      await getResource("/status", {}, signal),
      hasRole("review") && (await getResource("/review-summary", {}, signal)),
    ];
    if (JSON.stringify(state) !== lastStateJson) setChildren(body, renderStatus(...state, hasRole("admin")));
    lastStateJson = JSON.stringify(state);
  }
  const warning = pollWithWarning(POLL_MILLISECONDS, signal, refreshStatus);
  return [renderHeading("Status", "The cameras, and the server that serves this page"), warning, body];
}
