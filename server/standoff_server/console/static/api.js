// The HTTP API client. Every request has a timeout, and names the key that this tab displays.

const API_URL = new URL("../v1", import.meta.url).href; // relative, so that a proxy may add a path prefix
const TIMEOUT_MILLISECONDS = 10_000;
export const LONG_TIMEOUT_MILLISECONDS = 120_000; // for requests that process images or a whole gallery
const MIN_UPLOAD_BYTES_PER_MILLISECOND = 100;
const MAX_RETRIES = 3;
const RETRY_DELAY_MILLISECONDS = 1000;
const RETRYABLE_REASONS = ["RATE_LIMITED", "OVERLOADED"];
const EVENT_BY_REASON = { UNAUTHENTICATED: "ended", SESSION_CHANGED: "replaced" };

/** A failed request. `status` is undefined if no response arrived. */
export class ApiError extends Error {
  /** Whether the request was a write that the server may have applied. */
  isOutcomeUnknown = false;

  constructor({ reason, message, request_id: requestId }, status) {
    super(message);
    Object.assign(this, { reason, requestId, status });
  }
}

/** Dispatches "ended" when the session expires or is revoked, and "replaced" when another tab signs in. */
export const sessionEvents = new EventTarget();
/** Dispatches "change" when the current gallery's settings, subject count or photo count changes. */
export const galleryEvents = new EventTarget();

let currentKeyName = null;
export const getKeyName = () => currentKeyName;
export const setKeyName = (name) => (currentKeyName = name);

export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

// Browsers normalize dot segments, even percent-encoded ones. The server removes the appended tab.
const encodeSegment = (name) => encodeURIComponent(name === "." || name === ".." ? `${name}\t` : name);

/** Builds a route from a template literal, percent-encoding each interpolated name. */
export const encodePath = (parts, ...names) => String.raw({ raw: parts }, ...names.map(encodeSegment));

/** Parses JSON, keeping integers beyond 2^53 as raw JSON, so that saving metadata does not round them. */
export function parseJson(text) {
  return JSON.parse(text, (_, value, context) => {
    const losesPrecision = !Number.isSafeInteger(value) && /^-?\d+$/.test(context?.source);
    return losesPrecision ? JSON.rawJSON(context.source) : value;
  });
}

const toNonEmptyEntries = (values = {}) =>
  Object.entries(values).flatMap(([name, value]) =>
    [value]
      .flat()
      .filter((item) => item != null && item !== "")
      .map((item) => [name, JSON.isRawJSON?.(item) ? item.rawJSON : item]),
  );

export function buildUrl(route, query) {
  const parameters = new URLSearchParams(toNonEmptyEntries(query));
  return `${API_URL}${route}${parameters.size ? `?${parameters}` : ""}`;
}

function buildRequestBody({ json, form }) {
  if (json) return new Blob([JSON.stringify(json)], { type: "application/json" });
  if (!form) return undefined;
  const data = new FormData();
  for (const [name, value] of toNonEmptyEntries(form)) data.append(name, value);
  return data;
}

function getTimeout({ timeout, form }) {
  if (!form) return timeout ?? TIMEOUT_MILLISECONDS;
  const uploadBytes = toNonEmptyEntries(form).reduce((sum, [, value]) => sum + (value.size ?? 0), 0);
  return LONG_TIMEOUT_MILLISECONDS + uploadBytes / MIN_UPLOAD_BYTES_PER_MILLISECOND;
}

async function parseResponse(response) {
  const contentType = response.headers.get("content-type");
  if (response.status === 204) return null;
  if (response.ok) return contentType === "image/jpeg" ? response.blob() : parseJson(await response.text());
  const proxyError = { reason: "UNAVAILABLE", message: `the server's proxy answered ${response.status}` };
  throw new ApiError(contentType === "application/json" ? await response.json() : proxyError, response.status);
}

/** Sends one request. The timeout also covers reading the response body. */
async function sendRequest(method, route, options) {
  const { headers, keyName, keepalive } = options;
  const timeoutController = new AbortController();
  const timer = setTimeout(() => timeoutController.abort(), getTimeout(options));
  try {
    const response = await fetch(buildUrl(route, options.query), {
      method,
      body: buildRequestBody(options),
      headers: { ...headers, ...(keyName && { "Standoff-Expected-Key": encodeURIComponent(keyName) }) },
      signal: AbortSignal.any([timeoutController.signal, options.signal].filter(Boolean)),
      keepalive,
    });
    return await parseResponse(response);
  } catch (error) {
    if (error instanceof ApiError || options.signal?.aborted) throw error;
    throw new ApiError({ reason: "UNAVAILABLE", message: "the server does not answer" });
  } finally {
    clearTimeout(timer);
  }
}

/**
 * Calls `route` and returns its JSON, or a Blob for an image. For a request that changes data, use `createWriter`.
 * Options: query, json, form, headers, signal, timeout, keepalive, and keyName, which defaults to this tab's key.
 */
export async function callApi(method, route, { keyName = currentKeyName, ...options } = {}) {
  for (let attempt = 0; ; attempt++) {
    try {
      return await sendRequest(method, route, { keyName, ...options });
    } catch (error) {
      const eventName = EVENT_BY_REASON[error.reason];
      if (eventName && keyName && keyName === currentKeyName) sessionEvents.dispatchEvent(new Event(eventName));
      if (attempt === MAX_RETRIES || !RETRYABLE_REASONS.includes(error.reason)) throw error;
    }
    await sleep(RETRY_DELAY_MILLISECONDS);
  }
}

export const getResource = (route, query, signal) => callApi("GET", route, { query, signal });

/** Returns whether `error` means that its resource was erased. A restricted key loses access to an erased gallery. */
export const isGoneError = (error) => error.status === 404 || error.reason === "PERMISSION_DENIED";

/**
 * Creates a function like `callApi` for the writes of one user action. It marks an error after which the write may
 * have been applied, and gives a repetition of that write the same idempotency key, so that it is applied once.
 */
export function createWriter() {
  let unresolvedWrite = null;
  return async function write(method, route, options = {}) {
    const signature = JSON.stringify([method, route, toNonEmptyEntries(options.form), options.json], (_, value) =>
      value instanceof File ? [value.name, value.size, value.lastModified] : value,
    );
    const idempotencyKey =
      unresolvedWrite?.signature === signature
        ? unresolvedWrite.idempotencyKey
        : crypto.getRandomValues(new Uint32Array(4)).join("-");
    unresolvedWrite = null;
    try {
      return await callApi(method, route, { ...options, headers: { "Idempotency-Key": idempotencyKey } });
    } catch (error) {
      error.isOutcomeUnknown = !(error.status < 500 || ["OVERLOADED", "STORAGE_FULL"].includes(error.reason));
      if (error.isOutcomeUnknown) unresolvedWrite = { signature, idempotencyKey };
      throw error;
    }
  };
}

/** Runs `task` now and then at intervals of `milliseconds`, until `signal` aborts. `task` must not throw. */
export async function pollUntilAborted(milliseconds, signal, task) {
  while (!signal.aborted) {
    await task();
    await sleep(milliseconds);
  }
}
