// Every page works without this script. It keeps a page fresh by fetching it again and swapping the regions
// marked `data-live` that have changed, so the server's templates stay the only place where HTML is made.
"use strict";

const served = new WeakMap(); // an element's HTML as it came, before anyone opened or typed anything in it
const UNITS = [["day", 86400], ["hour", 3600], ["minute", 60], ["second", 1]];
const distances = new Intl.RelativeTimeFormat("en");
let latestRequest = 0;

function remember(page) {
  for (const element of page.querySelectorAll("[data-live], [data-live=children] > *")) {
    served.set(element, element.innerHTML);
  }
}

function showDistances() {
  for (const time of document.querySelectorAll("time")) {
    const seconds = (Date.parse(time.dateTime) - Date.now()) / 1000;
    const [unit, size] = UNITS.find(([, size]) => Math.abs(seconds) >= size) ?? UNITS.at(-1);
    const text = Math.abs(seconds) < 5 ? "just now" : distances.format(Math.trunc(seconds / size), unit);
    if (time.textContent !== text) time.textContent = text;
  }
}

function swap(old, fresh) {
  if (served.get(old) !== served.get(fresh)) old.replaceWith(fresh);
}

// A form that is being filled in stays as it is. New ones go last, so that no button moves under the pointer.
function swapChildren(old, fresh) {
  const wanted = new Map([...fresh.children].map((child) => [child.id, child]));
  for (const child of [...old.children]) {
    if (wanted.has(child.id)) swap(child, wanted.get(child.id));
    else retire(child);
    wanted.delete(child.id);
  }
  old.append(...wanted.values());
}

function retire(child) {
  if (!child.matches(".question") || !child.parentElement.matches(":hover")) return child.remove();
  child.inert = true;
  served.delete(child);
}

async function refresh(knownVersion = document.querySelector("[data-version]")?.dataset.version) {
  const request = ++latestRequest;
  const response = await fetch(location.href, { headers: { "Panel-Version": knownVersion ?? "" } });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!response.ok) throw new Error(page.querySelector("h1")?.textContent);
  if (request !== latestRequest) return;
  const focused = document.activeElement?.id;
  remember(page);
  for (const fresh of page.querySelectorAll("[data-live]")) {
    (fresh.dataset.live === "children" ? swapChildren : swap)(document.getElementById(fresh.id), fresh);
  }
  document.querySelector("main").dataset.refresh = page.querySelector("main").dataset.refresh;
  if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
  showDistances();
}

async function keepFresh() {
  const offline = document.getElementById("offline");
  while (document.querySelector("main").dataset.refresh) {
    await new Promise((done) => setTimeout(done, 1000 * document.querySelector("main").dataset.refresh));
    if (document.hidden) continue;
    try {
      await refresh();
      offline.hidden = true;
    } catch (error) {
      offline.textContent = `Not updating: ${error instanceof TypeError ? "no connection" : error.message}`;
      offline.hidden = false;
    }
  }
}

document.addEventListener("click", async (event) => {
  const link = event.target.closest("a[data-opens]");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  history.replaceState(null, "", link.href);
  await refresh("").catch(() => location.reload());
  const panel = document.getElementById("panel");
  if (getComputedStyle(panel).position !== "sticky") panel.scrollIntoView();
});

document.addEventListener("submit", (event) => {
  const form = event.target;
  const isDoubleClick = event.timeStamp - (form.dataset.sentAt ?? -Infinity) < 2000;
  if (isDoubleClick || (form.dataset.confirm && !confirm(form.dataset.confirm))) event.preventDefault();
  else form.dataset.sentAt = event.timeStamp;
});

// The cookie has taken over, and the token should be in no bookmark or screenshot.
const address = new URL(location);
address.searchParams.delete("token");
history.replaceState(null, "", address);

remember(document);
showDistances();
keepFresh();
