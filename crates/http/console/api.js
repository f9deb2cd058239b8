// Calls to the node, and the shapes of its answers.

/** @typedef {{user: string | null, ticket: string | null, node: number}} Login */
/** @typedef {{written: number, read: number, stored: number, free: number, size: number}} Load */
/**
 * @typedef {{id: number, address: string, version: string, rack: string, up: boolean, full: boolean,
 *   leaving: boolean, leaders: number, replicas: number, load: Load | null}} NodeStatus
 */
/** @typedef {[time: number, records: number, written: number, read: number]} Traffic */
/** @typedef {{id: string | null, problems: string[], warnings: string[], nodes: NodeStatus[], history: Traffic[]}} Cluster */
/** @typedef {{leader: number | null, replicas: number[], in_sync: number[]}} Partition */
/** @typedef {{name: string, replicas: number, partition_count: number, partitions: Partition[]}} Topic */
/**
 * @typedef {{config: Record<string, string>, partitions: (Partition & {offsets: [number, number] | null})[],
 *   partition_count: number, undone: string | null}} TopicDetail
 */
/** @typedef {{size: number, base64: string} | null} Field */
/**
 * @typedef {{offset: number, timestamp: number, key: Field, value: Field, headers: [string, Field][],
 *   header_count: number}} StoredRecord
 */
/** @typedef {{start: number, end: number, next: number, records: StoredRecord[]}} Page */
/** @typedef {[time: number, value: number]} Point */
/** @typedef {{name: string, state: string, member_count: number, history: Point[]}} Group */
/** @typedef {{id: string, client_id: string, partitions: [string, number][]}} Member */
/**
 * @typedef {{topic: string, partition: number, committed: number | null, end: number | null,
 *   lag: number | null, removed_unread: number, waiting_for: number | null}} Progress
 */
/** @typedef {{summary: Group, coordinator: number, members: Member[], offsets: Progress[]}} GroupDetail */
/**
 * @typedef {{name: string, state: string, age_ms: number | null, timeout_ms: number, topics: string[],
 *   groups: string[]}} Transaction
 */
/** @typedef {{topic: string, partition: number, first: number | null, end: number | null}} Holdup */
/**
 * @typedef {{login: Login, cluster: Cluster, topics: Topic[], topic: TopicDetail, records: Page,
 *   groups: {groups: Group[], is_cut_short: boolean}, group: GroupDetail,
 *   transactions: {transactions: Transaction[], is_cut_short: boolean},
 *   transaction: {summary: Transaction, partitions: Holdup[]}}} Answers
 */
/** @typedef {{topics: {name: string}, records: {partition: number, offset: number}}} Outcomes */

const TICKET = "millrace-ticket";
const PATIENCE_MS = 30_000;

export class Refusal extends Error {
  /**
   * @param {number} status 0 if there was no answer
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/**
 * @param {string} url
 * @param {{method?: string, body?: string, headers?: Record<string, string>, signal?: AbortSignal}} request
 */
async function call(url, request) {
  const ticket = sessionStorage.getItem(TICKET);
  const headers = { ...(ticket ? { authorization: `Bearer ${ticket}` } : {}), ...request.headers };
  const signals = [AbortSignal.timeout(PATIENCE_MS), ...(request.signal ? [request.signal] : [])];
  const response = await fetch(url, { ...request, headers, signal: AbortSignal.any(signals) }).catch(() => {
    const doubt = request.body ? " The change may have been made." : "";
    throw new Refusal(0, `This node does not answer. Any other node has the same console.${doubt}`);
  });
  if (!response.ok) throw new Refusal(response.status, (await response.text()).trim());
  return response.json();
}

/**
 * @template {keyof Answers} Name
 * @param {Name} name
 * @param {Record<string, string>} query
 * @param {AbortSignal} signal
 * @returns {Promise<Answers[Name]>}
 */
export function get(name, query, signal) {
  return call(`api/${name}?${new URLSearchParams(query)}`, { signal });
}

/**
 * @template {keyof Outcomes} Name
 * @param {Name} name
 * @param {object} body
 * @returns {Promise<Outcomes[Name]>}
 */
export function post(name, body) {
  const headers = { "content-type": "application/json" };
  return call(`api/${name}`, { method: "POST", headers, body: JSON.stringify(body) });
}

/**
 * Trades a password for a ticket, which lasts as long as the tab.
 * @param {string} user
 * @param {string} password
 */
export async function logIn(user, password) {
  const pair = btoa(String.fromCharCode(...new TextEncoder().encode(`${user}:${password}`)));
  /** @type {Login} */
  const login = await call("api/login", { headers: { authorization: `Basic ${pair}` } });
  sessionStorage.setItem(TICKET, login.ticket ?? "");
}

/** Has the node make the ticket void. */
export async function logOut() {
  await call("api/logout", { method: "POST" });
}

export function forgetLogin() {
  sessionStorage.removeItem(TICKET);
}
