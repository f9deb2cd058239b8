// The frame around every page: which one is shown, who is logged in, and the theme.

import { forgetLogin, get, logOut, Refusal } from "./api.js";
import { button, el, href, update } from "./dom.js";
import { group } from "./pages/group.js";
import { groups } from "./pages/groups.js";
import { login } from "./pages/login.js";
import { map } from "./pages/map.js";
import { overview } from "./pages/overview.js";
import { records } from "./pages/records.js";
import { topic } from "./pages/topic.js";
import { topics } from "./pages/topics.js";
import { transaction, transactions } from "./pages/transactions.js";

const THEME = "millrace-theme";
const RETRY_MS = 2000;
/** @type {Map<string, {tab: string, show: (visit: import("./dom.js").Visit) => void}>} */
const PAGES = new Map([
  ["", { tab: "Overview", show: overview }],
  ["partitions", { tab: "Partitions", show: map }],
  ["topics", { tab: "Topics", show: topics }],
  ["groups", { tab: "Groups", show: groups }],
  ["transactions", { tab: "Transactions", show: transactions }],
  ["topic", { tab: "Topics", show: topic }],
  ["records", { tab: "Topics", show: records }],
  ["group", { tab: "Groups", show: group }],
  ["transaction", { tab: "Transactions", show: transaction }],
]);
const TABS = [...PAGES].slice(0, 5);

const part = (/** @type {string} */ selector) => /** @type {HTMLElement} */ (document.querySelector(selector));
let visit = new AbortController();

/** Ends the present page, and returns the next one's place. */
function leave() {
  visit.abort();
  visit = new AbortController();
  const root = el("main");
  part("main").replaceWith(root);
  part("#trouble").hidden = true;
  return root;
}

/**
 * @param {number} pauseMs
 * @param {() => Promise<void>} work
 * @param {AbortSignal} signal
 */
async function poll(pauseMs, work, signal) {
  const trouble = part("#trouble");
  let hasFailed = false;
  while (!signal.aborted) {
    try {
      await work();
      if (hasFailed) trouble.hidden = true;
      hasFailed = false;
    } catch (error) {
      if (signal.aborted) return;
      if (error instanceof Refusal && error.status === 401) return askForLogin();
      [trouble.textContent, trouble.hidden, hasFailed] = [/** @type {Error} */ (error).message, false, true];
    }
    await new Promise((resume) => setTimeout(resume, hasFailed ? RETRY_MS : pauseMs));
    // A hidden tab draws no frames, and so asks for nothing.
    await new Promise(requestAnimationFrame);
  }
}

/** @param {import("./dom.js").Child[]} children */
function showAccount(...children) {
  const theme = button(
    "◐",
    () => {
      localStorage.setItem(THEME, document.documentElement.dataset.theme === "dark" ? "light" : "dark");
      applyTheme();
    },
    { "aria-label": "Switch between light and dark", title: "Switch between light and dark" },
  );
  part("#account").replaceChildren(el("div", { class: "tools" }, ...children, theme));
}

function applyTheme() {
  const theme = localStorage.getItem(THEME) ?? (darkness.matches ? "dark" : "light");
  document.documentElement.dataset.theme = theme;
}

async function endLogin() {
  const isVoid = await logOut().then(
    () => true,
    (/** @type {Refusal} */ error) => error.status === 401,
  );
  askForLogin();
  if (isVoid) return;
  const trouble = part("#trouble");
  trouble.textContent = "This tab has forgotten the login, but the node did not answer. There it ends within 12 hours.";
  trouble.hidden = false;
}

function askForLogin() {
  forgetLogin();
  update(part("nav"));
  showAccount();
  login(leave(), route);
}

function route() {
  const [root, [name = "", search]] = [leave(), location.hash.slice(2).split("?", 2)];
  const [page, query, { signal }] = [PAGES.get(name), new URLSearchParams(search), visit];
  if (!page) return location.replace(href(""));
  document.title = `${query.get("name") ?? page.tab} · Millrace`;
  const known = new AbortController();
  const begin = async () => {
    const { user, node } = await get("login", {}, signal);
    known.abort();
    const tabs = TABS.map(([to, { tab }]) =>
      el("a", { href: href(to), "aria-current": tab === page.tab && "page" }, tab),
    );
    update(part("nav"), tabs);
    showAccount(
      el("small", {}, user ? `${user} on node ${node}` : `Node ${node}`),
      user && button("Log out", endLogin),
    );
    page.show({
      root,
      query,
      signal,
      poll: (ms, work, until = signal) => poll(ms, work, AbortSignal.any([signal, until])),
    });
  };
  poll(0, begin, AbortSignal.any([signal, known.signal]));
}

const darkness = matchMedia("(prefers-color-scheme: dark)");
darkness.addEventListener("change", applyTheme);
addEventListener("hashchange", route);
applyTheme();
route();
