// Formatting of numbers, times and error reasons for non-technical users.

const DURATION_UNITS = [
  ["day", 86400],
  ["hour", 3600],
  ["minute", 60],
  ["second", 1],
];
// Longer odds are far beyond the range of any calibration, so an exact figure would be false precision.
const MAX_DISPLAYED_ODDS = 1e6;
const LABEL_BY_MODALITY = { thermal: "Thermal face", thermal_to_thermal: "Thermal face, against thermal photos" };

export const formatCount = (number) => number.toLocaleString("en");
export const formatPlural = (number, singular, plural = `${singular}s`) =>
  `${formatCount(number)} ${number === 1 ? singular : plural}`;
export const capitalize = (text) => text.charAt(0).toUpperCase() + text.slice(1);
/** Converts an identifier such as `face_encoder` or `NOT_A_FACE` to words. */
export const formatIdentifier = (name) => capitalize(name.toLowerCase().replaceAll("_", " "));
export const formatModality = (modality) => LABEL_BY_MODALITY[modality] ?? formatIdentifier(modality);
export const formatSentence = (text) => capitalize(text) + (/[.!?]$/.test(text) ? "" : ".");
export const formatPercent = (numerator, denominator) =>
  (numerator / denominator).toLocaleString("en", { style: "percent", maximumFractionDigits: 1 });

/** Formats `time` as the value of a datetime-local input, in the browser's time zone. */
export function formatLocalIsoTime(time) {
  const date = new Date(time);
  return new Date(date - date.getTimezoneOffset() * 60000).toISOString().slice(0, 19);
}

export const formatDateTime = (time) => formatLocalIsoTime(time).replace("T", " ");

/** Formats `time` as a time of day, preceded by the date unless that is today. */
export function formatRecentTime(time) {
  const [day, timeOfDay] = formatLocalIsoTime(time).split("T");
  return formatLocalIsoTime(Date.now()).startsWith(day) ? timeOfDay : `${day} ${timeOfDay}`;
}

export const formatExpiry = (time) => (time ? formatDateTime(time) : "never");

/** Formats a position in a recording, such as "1:05:09 in". */
export function formatOffset(seconds) {
  const minutesAndSeconds = new Date(seconds * 1000).toISOString().slice(14, 19);
  return `${Math.floor(seconds / 3600)}:${minutesAndSeconds} in`;
}

/** Formats when a review's subject was seen. A recording with no start time has only an offset. */
export const formatMatchTime = (review, formatTime = formatRecentTime) =>
  review.recording && !review.recorded_at ? formatOffset(review.offset) : formatTime(review.time);

/** Converts a date input's `day` and an optional `endTime` on that day to the API's `since` and `until`. */
export function getDayRange(day, endTime) {
  if (!day) return {};
  const start = new Date(`${day}T00:00`);
  const end = new Date(start);
  end.setDate(end.getDate() + 1);
  return { since: start.toISOString(), until: (endTime ? new Date(`${day}T${endTime}`) : end).toISOString() };
}

export function formatDuration(seconds) {
  const [unit, unitSeconds] = DURATION_UNITS.find(([, length]) => seconds % length === 0) ?? DURATION_UNITS.at(-1);
  return formatPlural(seconds / unitSeconds, unit);
}

export function formatOdds(probability) {
  if (probability == null) return "not known";
  if (probability < 1 / MAX_DISPLAYED_ODDS) return "under 1 in a million";
  if (probability > 0.5) return "more often than not";
  return `1 in ${(1 / probability).toLocaleString("en", { maximumSignificantDigits: 2 })}`;
}

export const EXTRAPOLATION_NOTICE = "That figure is an estimate, beyond what was measured.";

export function describeFalseMatchProbability({ false_match_probability: probability }) {
  if (probability == null) return "It is not known how often a stranger would score this well.";
  let frequency = `about ${formatOdds(probability).replace("1 in", "once in")} tries`;
  if (probability < 1 / MAX_DISPLAYED_ODDS) frequency = "less than once in a million tries";
  if (probability > 0.5) frequency = formatOdds(probability);
  return `A stranger would score this well ${frequency}.`;
}

export const formatMetadataValue = (value) => (typeof value === "string" ? value : JSON.stringify(value));

const HINT_BY_REASON = {
  NO_FACE: "Use a photo in which the face is seen from the front.",
  POOR_QUALITY: "Use a larger, sharper or better lit photo.",
  NOT_A_FACE: "Use a photograph of the person.",
  BAD_IMAGE: "Save it again as a JPEG or PNG file.",
  TOO_LARGE: "Scale it down first.",
  DISTORTED: "Use a plain portrait, taken with an ordinary lens in even light.",
  MISFILED: "Check that it shows this person.",
};
const MESSAGE_BY_REASON = {
  SUBJECT_NOT_FOUND: "this person is no longer here: they were erased, merged or given another id",
  GALLERY_NOT_FOUND: "this gallery has been erased",
  REVIEW_NOT_FOUND: "the match has expired, or its person was erased",
  SEVERAL_FACES: "the photo shows several faces of similar size. Crop it to one person",
  WRONG_MODALITY: "the photo is not of the kind that is chosen. Choose “Face” or “Thermal face” to suit it",
  REVISION_MISMATCH: "nothing was done, because someone else has just changed it. Look at it again first",
};
const LABEL_BY_PARAMETER = {
  default_fpir: "the false-match rate",
  expires_at: "the expiry",
  into_subject_id: "the id",
  metadata_json: "the details",
  metadata_patch_json: "the details",
  new_subject_id: "the id",
  rate_limit: "calls a second",
  subject_id: "the id",
  subject_query: "the search",
};
const LABEL_BY_OPERATOR = { ">=": "at least", "<=": "at most", ">": "more than", "<": "less than" };
// Quoted text is matched first, so that a user's name within it is not rewritten.
const API_TERM = /(?<!\w)(?:'[^']*'|"[^"]*")|\b[a-z]+(?:_[a-z]+)+\b|(?<= )[<>]=?(?= )/g;

/** Replaces the parameter names and operators in a server's message with words. */
export const replaceApiTerms = (message) =>
  message.replace(API_TERM, (term) =>
    /^['"]/.test(term) ? term : (LABEL_BY_PARAMETER[term] ?? LABEL_BY_OPERATOR[term] ?? term.replaceAll("_", " ")),
  );

/** Describes an API error, a refused photo, or a validation error of the console's own, which has no `reason`. */
export function describeError({ reason, message, isOutcomeUnknown }) {
  const sentence = formatSentence(reason ? (MESSAGE_BY_REASON[reason] ?? replaceApiTerms(message)) : message);
  const hint = isOutcomeUnknown ? "It may or may not have been done. It is safe to try again." : HINT_BY_REASON[reason];
  return hint ? `${sentence} ${hint}` : sentence;
}
