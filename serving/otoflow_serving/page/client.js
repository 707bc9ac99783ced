// URLs are relative, so the page also works under a gateway's prefix. The token is held only in memory.
import { getElement } from "./dom.js";

const TIMEOUT_SECONDS = 30;
const MIN_UPLOAD_BYTES_PER_SECOND = 256 * 1024;

let token = "";

export const hasToken = () => Boolean(token);

export function setToken(value) {
  token = value;
}

/** Return the response's body. Throws on an error status, a timeout, or when `signal` aborts. */
export async function sendRequest(path, { body, signal } = {}) {
  const files = body instanceof FormData ? body.getAll("image") : [];
  const byteCount = files.reduce((total, file) => total + file.size, 0);
  const timeoutSeconds = TIMEOUT_SECONDS + Math.floor(byteCount / MIN_UPLOAD_BYTES_PER_SECOND);
  const timeout = new AbortController();
  const timer = setTimeout(() => timeout.abort(), 1000 * timeoutSeconds);
  let response, content;
  try {
    response = await fetch(path, {
      method: body ? "POST" : "GET",
      headers: token ? { Authorization: `Bearer ${token}` } : {},
      body,
      signal: AbortSignal.any([timeout.signal, signal ?? timeout.signal]),
    });
    content = new Response(await response.blob());
  } catch {
    throw new Error(
      timeout.signal.aborted ? `the server did not answer within ${timeoutSeconds} s` : "the server cannot be reached",
    );
  } finally {
    clearTimeout(timer);
  }
  if (response.ok) return content;
  if (response.status === 401) getElement("sign-in").hidden = false;
  const { error } = await content.json().catch(() => ({}));
  throw Object.assign(new Error(error ?? `the server answered ${response.status}`), { status: response.status });
}

export const fetchJson = async (path, options) => (await sendRequest(path, options)).json();

/** Return a form of `files`. A file name often contains the patient's name, so it is not sent. */
export function createExamForm(files) {
  const form = new FormData();
  for (const file of files) form.append("image", file, "image");
  return form;
}
