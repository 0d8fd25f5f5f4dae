// Signs in, and keeps the page up to date.

import * as api from "./api.js";
import { refreshChart } from "./chart.js";
import { refreshList } from "./list.js";
import { drawExchanges, drawTiles } from "./overview.js";
import { announceChange, byId, causeOf, draw, field, make, setText } from "./page.js";

const REFRESH = 2000;

/** Refreshes run one after another, so that an old answer never replaces a newer one. */
let latest = Promise.resolve();

/** @param {boolean} isStale Whether something is known to have changed. */
const refresh = (isStale) => (latest = latest.then(() => update(isStale)).catch(showFailure));

/** @param {boolean} isStale */
async function update(isStale) {
  if (api.token.get() === null) return showSignedIn(false);
  const stats = await api.stats();
  const vhost = field("vhost").value || undefined;
  const vhosts = [...new Set([vhost ?? stats.default_vhost, ...stats.exchanges.map((entry) => entry.vhost)])].sort();
  draw("vhost", vhosts, () => [
    new Option("All virtual hosts", ""),
    ...vhosts.map((name) => new Option(name, name, false, name === vhost)),
  ]);
  const exchanges = stats.exchanges.filter((entry) => !vhost || entry.vhost === vhost);
  const now = stats.now_ms;
  refreshList({ vhost, exchanges, now }, isStale);
  const [first] = await Promise.all([api.list({ vhost, state: "pending", limit: 1 }), refreshChart(vhost, now)]);

  setText("instance", `${stats.instance} · ${stats.version}`);
  drawProblems(stats.problems);
  drawTiles(exchanges, first.messages.at(0), now);
  drawExchanges(exchanges, !vhost && vhosts.length > 1);
  showSignedIn(true);
}

/** @param {boolean} isSignedIn */
function showSignedIn(isSignedIn) {
  byId("console").hidden = !isSignedIn;
  byId("sign-in").hidden = isSignedIn;
  if (!isSignedIn) byId("token").focus();
}

/** @param {string[]} problems */
function drawProblems(problems) {
  setText("health", problems.length ? "Needs attention" : "Healthy", problems.length ? "pill bad" : "pill good");
  byId("problems").hidden = problems.length === 0;
  draw("problems", problems, () => problems.map((problem) => make("li", {}, problem)));
}

/** @param {unknown} error */
function showFailure(error) {
  if (error instanceof api.Unauthorized) {
    api.token.forget();
    setText("sign-in-error", error.message);
  } else {
    drawProblems([`${causeOf(error)} What is shown may be out of date.`]);
  }
  showSignedIn(api.token.get() !== null);
}

byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  api.token.set(field("token").value.trim());
  field("token").value = "";
  setText("sign-in-error", "");
  announceChange();
};
byId("sign-out").onclick = () => {
  api.token.forget();
  location.reload();
};
byId("vhost").onchange = announceChange;
document.addEventListener("changed", () => refresh(true));

await refresh(true);
for (;;) {
  await new Promise((resolve) => setTimeout(resolve, REFRESH));
  if (!document.hidden && api.token.get() !== null) await refresh(false);
}
