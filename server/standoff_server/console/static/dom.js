// DOM construction. Strings always become text nodes, so user input cannot inject markup.

const flattenChildren = (children) => children.flat(Infinity).filter((child) => child || child === 0);

/** Creates an element, hyperscript style: `h("button.primary", {onclick}, "Save")`. Skips false and null children. */
export function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  element.append(...flattenChildren(children));
  return element;
}

/** Replaces the children of `element`. If a child had the focus, its successor with the same `data-key` gets it. */
export function setChildren(element, ...children) {
  const focusedKey = element.contains(document.activeElement) && document.activeElement.dataset.key;
  element.replaceChildren(...flattenChildren(children));
  if (focusedKey) element.querySelector(`[data-key="${CSS.escape(focusedKey)}"]`)?.focus({ preventScroll: true });
}

export const createButton = (label, onclick, variant = "plain", attributes = {}) =>
  h(`button.${variant}`, { type: "button", onclick, ...attributes }, label);

/** Wraps user input in `<bdi>`, so that its bidirectional controls cannot reorder the surrounding text. */
export const isolateText = (text) => h("bdi", null, text);

export const toJpegDataUrl = (base64) => `data:image/jpeg;base64,${base64}`;

/** Creates an `<img>` for a file or blob, and revokes its object URL once it has loaded. */
export function createBlobImage(blob, alt) {
  const image = h("img", { src: URL.createObjectURL(blob), alt });
  for (const event of ["load", "error"]) {
    image.addEventListener(event, () => URL.revokeObjectURL(image.src));
  }
  return image;
}
