// The entry point: the session's start and end.

import { callApi, getResource, sessionEvents, setKeyName } from "./api.js";
import { closeAllDialogs, enableDialogEscape, hasUnsavedDialog } from "./components/dialogs.js";
import { createField, createForm, createInput, createSubmitButton } from "./components/forms.js";
import { renderBanner, renderError, showWarning } from "./components/states.js";
import { flushVerdicts, hasUnrecordedVerdicts, noteDrafts } from "./components/verdicts.js";
import { h, isolateText, setChildren } from "./dom.js";
import { applyTheme, renderBrand, renderShell } from "./shell.js";
import { enableShortcuts } from "./shortcuts.js";

const root = document.getElementById("root");
let sessionController = null; // an AbortController, or null when signed out

/** Removes everything that the session displayed, except for alerts, which only the user dismisses. */
function endSession() {
  sessionController?.abort();
  sessionController = null;
  setKeyName(null);
  closeAllDialogs();
  noteDrafts.clear();
  setChildren(document.getElementById("notice"));
  setChildren(root);
}

function startSession(key) {
  endSession();
  sessionController = new AbortController();
  setKeyName(key.name);
  setChildren(root, renderShell(key, sessionController.signal, signOut));
}

function showSignInForm(notice) {
  endSession();
  const secretInput = createInput({ type: "password", required: true, pattern: "[ -~]+" });
  async function signIn() {
    startSession(
      await callApi("POST", "/session", { headers: { Authorization: `Bearer ${secretInput.value.trim()}` } }),
    );
  }
  const form = createForm(
    createField("Key", secretInput, "Your administrator can make one for you."),
    createSubmitButton("Sign in"),
    signIn,
  );
  document.title = "Sign in · Standoff";
  setChildren(
    root,
    h(
      "main.sign-in",
      null,
      h("div.card.stack", null, renderBrand(), h("h1", null, "Sign in"), notice, h("fieldset.lockable", null, form)),
    ),
  );
  secretInput.focus();
}

/** Starts the session that the browser's cookie holds, or shows the sign-in form. Resolves to its key, if any. */
async function resumeSession() {
  endSession();
  try {
    const key = await getResource("/session");
    if (key) startSession(key);
    else showSignInForm();
    return key;
  } catch (error) {
    showSignInForm(error.reason !== "UNAUTHENTICATED" && renderError(error));
  }
}

async function signOut() {
  try {
    await flushVerdicts();
    await callApi("DELETE", "/session");
    showSignInForm();
  } catch {
    showWarning("You may still be signed in: the server does not answer.");
  }
}

sessionEvents.addEventListener("ended", () =>
  showSignInForm(renderBanner("warn", "Your session has ended, or its key was revoked.")),
);
sessionEvents.addEventListener("replaced", async () => {
  const key = await resumeSession();
  if (key) showWarning("Another tab signed in as ", isolateText(key.name), ", so this tab now uses that key too.");
});
// A hidden page may be frozen or closed before an undo period ends.
document.addEventListener("visibilitychange", () => document.hidden && flushVerdicts({ keepalive: true }));
window.addEventListener("beforeunload", (event) => {
  if (hasUnsavedDialog() || hasUnrecordedVerdicts()) event.preventDefault();
});
// Prevent the browser from navigating to a file that is dropped outside a drop zone.
for (const eventName of ["dragover", "drop"]) window.addEventListener(eventName, (event) => event.preventDefault());
enableShortcuts();
enableDialogEscape();
applyTheme();
resumeSession();
