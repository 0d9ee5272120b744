// The application shell: navigation filtered by the key's roles, and the gallery selector.

import { encodePath, galleryEvents, getResource, isGoneError, pollUntilAborted, sessionEvents } from "./api.js";
import { closeAllDialogs, hasBusyDialog, hasUnsavedDialog } from "./components/dialogs.js";
import { createField, createSelect } from "./components/forms.js";
import { renderHeading } from "./components/layout.js";
import { loadRegion, renderEmptyState, showWarning } from "./components/states.js";
import { createButton, h, isolateText, setChildren } from "./dom.js";
import { renderAuditPage } from "./pages/audit.js";
import { renderFlaggedPage } from "./pages/flagged.js";
import { renderGalleriesPage } from "./pages/galleries.js";
import { renderHistoryPage } from "./pages/history.js";
import { renderKeysPage } from "./pages/keys.js";
import { renderPeoplePage } from "./pages/people.js";
import { renderReviewPage } from "./pages/review.js";
import { renderSightingsPage } from "./pages/sightings.js";
import { renderStatusPage } from "./pages/status.js";
import { renderTryPage } from "./pages/try.js";

// An idle screen stops showing faces this soon after its key is revoked, or its gallery or person is erased.
const POLL_MILLISECONDS = 3000;
const PAGES = [
  { title: "Review", role: "review", coversAllGalleries: true, render: renderReviewPage },
  { title: "History", role: "review", needsGallery: true, render: renderHistoryPage },
  { title: "Sightings", role: "review", needsGallery: true, render: renderSightingsPage },
  { title: "People", role: "enroll", needsGallery: true, render: renderPeoplePage },
  { title: "Flagged", role: "enroll", needsGallery: true, render: renderFlaggedPage },
  { title: "Try", role: "match", needsGallery: true, render: renderTryPage },
  { title: "Audit", role: "audit", render: renderAuditPage },
  { title: "Galleries", role: "admin", render: renderGalleriesPage },
  { title: "Keys", role: "admin", needsAllGalleries: true, render: renderKeysPage },
  { title: "Status", coversAllGalleries: true, render: renderStatusPage },
];

const getPageHash = (page) => `#${page.title.toLowerCase()}`;

export const renderBrand = () => h("div.brand", null, h("img", { src: "console/icon.svg", alt: "" }), "Standoff");

export function applyTheme() {
  document.documentElement.style.colorScheme = localStorage.getItem("theme") ?? "light dark";
}

function createThemeSelector() {
  const themes = [
    ["light dark", "Automatic"],
    ["light", "Light"],
    ["dark", "Dark"],
  ];
  const themeSelect = createSelect(themes, localStorage.getItem("theme"));
  themeSelect.addEventListener("change", () => {
    localStorage.setItem("theme", themeSelect.value);
    applyTheme();
  });
  return createField("Theme", themeSelect);
}

/** Renders the console for `key` until `signal` aborts. `signOut()` ends the session. */
export function renderShell(key, signal, signOut) {
  const hasRole = (role) => key.roles.includes(role) || key.roles.includes("admin");
  const pages = PAGES.filter(
    (page) => (!page.role || hasRole(page.role)) && !(page.needsAllGalleries && key.galleries.length),
  );
  const links = pages.map((page) => h("a", { href: getPageHash(page) }, page.title));
  const [main, gallerySelect] = [h("main"), createSelect([])];
  let pageController = new AbortController();
  let displayedGallery = null; // the gallery whose data the page shows, as last fetched

  async function buildPage(page, pageSignal) {
    const galleries = await getResource("/galleries", {}, pageSignal);
    const gallery = galleries.find((candidate) => candidate.name === sessionStorage.getItem("gallery")) ?? galleries[0];
    setChildren(
      gallerySelect,
      page.coversAllGalleries
        ? h("option", null, "All galleries")
        : galleries.map(({ name }) => h("option", { value: name, selected: name === gallery.name }, name)),
    );
    gallerySelect.disabled = !gallery || page.coversAllGalleries;
    if (page.needsGallery) displayedGallery = gallery;
    if (page.needsGallery && !gallery) {
      const hint = hasRole("admin") ? "Create one under Galleries." : "None that this key may use exists yet.";
      return [renderHeading(page.title), renderEmptyState("There is no gallery", hint)];
    }
    return page.render({ key, hasRole, galleries, gallery, signal: pageSignal, rerender: renderPage });
  }

  async function renderPage() {
    pageController.abort();
    [pageController, displayedGallery] = [new AbortController(), null];
    const pageSignal = AbortSignal.any([signal, pageController.signal]);
    const page = pages.find((candidate) => getPageHash(candidate) === location.hash) ?? pages[0];
    links.forEach((link, index) => (link.ariaCurrent = pages[index] === page ? "page" : null));
    links[pages.indexOf(page)].scrollIntoView({ block: "nearest", inline: "nearest" });
    document.title = `${page.title} · Standoff`;
    if (!hasUnsavedDialog()) closeAllDialogs();
    await loadRegion(main, () => buildPage(page, pageSignal));
    main.querySelector("h1")?.focus();
  }

  async function checkGallery() {
    const previous = displayedGallery;
    const latest = await getResource(encodePath`/galleries/${previous.name}`, {}, signal).catch((error) => {
      if (!isGoneError(error)) throw error;
    });
    // A dialog's own request may be the cause of the change, so let that dialog report it.
    if (previous !== displayedGallery || hasBusyDialog()) return;
    displayedGallery = latest;
    if (!latest) {
      closeAllDialogs();
      showWarning("The gallery ", isolateText(previous.name), " has been erased.");
      renderPage();
    } else if (JSON.stringify(latest) !== JSON.stringify(previous)) {
      galleryEvents.dispatchEvent(new Event("change"));
    }
  }

  async function checkSession() {
    if (!(await getResource("/session", {}, signal))) sessionEvents.dispatchEvent(new Event("ended"));
    else if (displayedGallery) await checkGallery();
  }

  gallerySelect.addEventListener("change", () => {
    sessionStorage.setItem("gallery", gallerySelect.value);
    renderPage();
  });
  window.addEventListener("hashchange", renderPage, { signal });
  // Ignore network errors here: each page reports its own.
  pollUntilAborted(POLL_MILLISECONDS, signal, () => checkSession().catch(() => {}));
  renderPage();

  return h(
    "div.shell",
    null,
    h(
      "aside",
      null,
      renderBrand(),
      createField("Gallery", gallerySelect),
      h("nav", { "aria-label": "Sections" }, links),
      h(
        "footer",
        null,
        createThemeSelector(),
        h("p", null, h("small", null, "Signed in as"), isolateText(key.name)),
        createButton("Sign out", signOut),
      ),
    ),
    main,
  );
}
