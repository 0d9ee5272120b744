// Stored photos, and previews of local files.

import { callApi, encodePath, getResource } from "../api.js";
import { createBlobImage, h, setChildren, toJpegDataUrl } from "../dom.js";

// Previews are requested one at a time, because a browser opens few connections and the polls need one.
let previewQueue = Promise.resolve();

export const isClip = (file) => file.type.startsWith("video/");

/** Renders a square frame, which shows the result of `imagePromise` or else `fallbackText`. */
function renderFrame(imagePromise, fallbackText) {
  const frame = h("div.picture");
  imagePromise.then(
    (image) => setChildren(frame, image),
    () => setChildren(frame, h("p", null, fallbackText)),
  );
  return frame;
}

export const renderCrop = (base64, alt) => h("div.picture", null, h("img", { src: toJpegDataUrl(base64), alt }));

export function renderStoredPhoto(gallery, subjectId, photoId) {
  const request = getResource(encodePath`/galleries/${gallery}/subjects/${subjectId}/photos/${photoId}`);
  return renderFrame(
    request.then((crop) => createBlobImage(crop, "Enrolled photo")),
    "Cannot be shown",
  );
}

/** Renders the subject's first stored photo, preferring a face. */
export function renderPortrait(gallery, { subject_id: subjectId, photos }) {
  const storedPhotos = photos.filter((photo) => !photo.imported);
  const photo = storedPhotos.find(({ modality }) => modality === "face") ?? storedPhotos[0];
  return photo ? renderStoredPhoto(gallery, subjectId, photo.id) : h("div.picture", null, h("p", null, "No photo"));
}

/** Renders captioned pictures side by side. `figures` are `[caption, picture]` pairs. */
export const renderFigures = (...figures) =>
  h(
    "div.pictures",
    null,
    figures.map(([caption, picture]) => h("figure", null, h("figcaption", null, caption), picture)),
  );

/** Resolves to an `<img>` of `file` and the file's size in pixels. The server converts what the browser cannot show. */
export async function loadPreview(file, alt) {
  const image = createBlobImage(file, alt);
  try {
    await image.decode();
    return { image, width: image.naturalWidth, height: image.naturalHeight };
  } catch (error) {
    if (isClip(file)) throw error;
  }
  const request = previewQueue.then(() => callApi("POST", "/preview", { form: { image: file } }));
  previewQueue = request.catch(() => {});
  const { jpeg, width, height } = await request;
  return { image: h("img", { src: toJpegDataUrl(jpeg), alt }), width, height };
}

export const renderFilePreview = (file) =>
  renderFrame(
    loadPreview(file, "Preview").then(({ image }) => image),
    isClip(file) ? "Clip" : "?",
  );
