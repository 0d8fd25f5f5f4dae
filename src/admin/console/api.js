// Calls to the admin API, and the parts of its answers that the console reads.

/** @typedef {string | {base64: string}} Text */
/** @typedef {{pending: number, pending_bytes: number, parked: number}} Counts */
/** @typedef {Counts & {vhost: string, exchange: string, paused: boolean}} Exchange */
/**
 * @typedef {Counts & {instance: string, version: string, default_vhost: string, now_ms: number, problems: string[],
 *   exchanges: Exchange[]}} Stats
 */
/** @typedef {{from_ms: number, step_ms: number, before: number, counts: number[], after: number}} Histogram */
/**
 * @typedef {{id: string, due_ms: number, vhost: string, exchange: string, routing_key: Text, queue: string | null,
 *   key: Text | null, parked: {reason: string, at: string, detail: string} | null,
 *   properties: Record<string, unknown> & {headers?: Record<string, unknown>},
 *   body: Text, body_size: number, body_truncated: boolean}} Message
 */
/** @typedef {{messages: Message[], next: string | null, warning: string | null}} Page */
/** @typedef {Record<string, string | number | boolean | undefined>} Parameters */

/** The token lasts as long as the tab, and no cookie carries it to a request that another site makes. */
export const token = {
  get: () => sessionStorage.getItem("token"),
  /** @param {string} value */
  set: (value) => sessionStorage.setItem("token", value),
  forget: () => sessionStorage.removeItem("token"),
};

export class Unauthorized extends Error {}

/**
 * @param {"GET" | "POST"} method
 * @param {string} path
 * @param {Parameters} parameters Those that are undefined are left out.
 * @param {AbortSignal} [signal]
 */
async function call(method, path, parameters, signal) {
  const given = Object.entries(parameters).filter(([, value]) => value !== undefined);
  const query = new URLSearchParams(given.map(([name, value]) => [name, String(value)]));
  const headers = { authorization: `Bearer ${token.get()}` };
  const response = await fetch(`api/v1/${path}?${query}`, { method, headers, signal }).catch(() => {
    throw new Error("The sidecar does not answer.");
  });
  if (response.ok) return response.json();
  if (response.status === 401) throw new Unauthorized("This is not the sidecar's token.");
  const problem = await response.json().catch(() => ({ message: `The answer was ${response.status}.` }));
  throw new Error(problem.message);
}

/** For the requests that take no scan. */
const promptly = () => AbortSignal.timeout(10_000);

/** @type {() => Promise<Stats>} */
export const stats = () => call("GET", "stats", {}, promptly());

/** @type {(parameters: Parameters) => Promise<Histogram>} */
export const histogram = (parameters) => call("GET", "histogram", parameters, promptly());

/** @type {(parameters: Parameters, signal?: AbortSignal) => Promise<Page>} */
export const list = (parameters, signal = promptly()) => call("GET", "messages", parameters, signal);

/** @type {(id: string) => Promise<Message>} */
export const message = (id) => call("GET", `messages/${id}`, {}, promptly());

/** @type {(path: string, parameters: Parameters) => Promise<{count: number}>} */
export const change = (path, parameters) => call("POST", path, parameters);
