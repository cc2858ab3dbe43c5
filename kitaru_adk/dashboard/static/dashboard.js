// The server's templates are the only place where HTML is made. This script keeps a page fresh by fetching it again
// and changing, in the regions marked `data-live`, only the nodes that differ: scroll, folds and typing all stay.
import { restoreDrafts } from "./drafts.js";
import { keepingStill, pointerRestsOn } from "./gestures.js";

const main = document.querySelector("main");
const READERS_OWN = ["open", "style"]; // attributes that the reader or this script has set
let latestRequest = 0;

// Updating in place

function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.matches("input:not([type=hidden]), textarea, [data-own]")) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (READERS_OWN.includes(name) || old.getAttribute(name) === value) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  if (old.matches("[data-still]") && pointerRestsOn(old)) morphThoseShown(old, fresh);
  else morphChildren(old, fresh);
}

// Not `node.id`, which for a form is its field of that name.
const identityOf = (node) => node.getAttribute?.("id") || node.nodeName;

// A child is matched by its id, or else is the next of its kind that has none.
function morphChildren(old, fresh) {
  const spare = Map.groupBy(old.childNodes, identityOf);
  const pairs = [...fresh.childNodes].map((node) => [spare.get(identityOf(node))?.shift(), node]);
  for (const node of [...spare.values()].flat()) node.remove();
  let next = old.firstChild;
  for (const [kept, node] of pairs) {
    if (kept) morph(kept, node);
    // An element that is moved loses its focus and its scroll, so the text between elements moves instead.
    while (kept instanceof Element && next instanceof Text) next = next.nextSibling;
    if (kept && kept === next) next = next.nextSibling;
    else old.insertBefore(kept ?? node, next);
  }
}

function morphThoseShown(old, fresh) {
  for (const child of old.children) {
    const match = [...fresh.children].find((each) => each.id === child.id);
    if (match) morph(child, match);
  }
}

// A card never leaves or shrinks, and new ones go last, so that no button moves under the pointer.
function morphCard(old, fresh) {
  if (old.matches(".settled") !== fresh.matches(".settled")) {
    old.style.minHeight = `${old.offsetHeight}px`;
    old.querySelector(".complaint").hidden = true;
  }
  morph(old, fresh);
}

function morphCards(old, fresh, departed) {
  const wanted = new Map([...fresh.children, ...departed].map((child) => [child.id, child]));
  for (const child of [...old.children]) {
    if (wanted.has(child.id)) (child.matches(".question") ? morphCard : morph)(child, wanted.get(child.id));
    else if (!child.matches(".question")) child.remove();
    wanted.delete(child.id);
  }
  old.append(...wanted.values());
}

async function load(address, options) {
  const response = await fetch(address, options);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!response.ok && !page.querySelector(".question")) throw new Error(page.querySelector("[role=alert]")?.textContent);
  return page;
}

const causeOf = (error) => (error instanceof TypeError ? "The dashboard does not answer." : error.message);

// The cards that the page no longer lists: they are settled, or newer ones have pushed them off it.
async function departedCards(page) {
  const cards = [...document.querySelectorAll(".question[data-source]")].filter((card) => !page.getElementById(card.id));
  const found = await Promise.allSettled(cards.map(async (card) => (await load(card.dataset.source)).getElementById(card.id)));
  return found.map((result) => result.value).filter(Boolean);
}

async function refresh(knownVersion = document.querySelector("[data-version]")?.dataset.version) {
  const request = ++latestRequest;
  const page = await load(location.href, { headers: { "Panel-Version": knownVersion ?? "" } });
  const departed = await departedCards(page);
  if (request !== latestRequest) return;
  keepingStill(() => {
    for (const fresh of page.querySelectorAll("[data-live]")) {
      const old = document.getElementById(fresh.id);
      if (fresh.dataset.live === "cards") morphCards(old, fresh, departed);
      else morph(old, fresh);
    }
  });
  // After a restart, the forms that were not fetched again need the new token too.
  const token = page.querySelector("[name=csrf]")?.value;
  if (token) for (const field of document.querySelectorAll("[name=csrf]")) field.value = token;
  main.dataset.refresh = page.querySelector("main").dataset.refresh;
  restoreDrafts();
}

async function update() {
  const offline = document.getElementById("offline");
  if (!main.dataset.refresh || document.hidden || document.querySelector("[aria-busy]")) return;
  try {
    await refresh();
    offline.hidden = true;
  } catch (error) {
    offline.textContent = `Not updating. ${causeOf(error)}`;
    offline.hidden = false;
  }
}

async function keepFresh() {
  document.addEventListener("visibilitychange", update);
  while (main.dataset.refresh) {
    await new Promise((done) => setTimeout(done, 1000 * main.dataset.refresh));
    await update();
  }
}

// Answering, without leaving the page

async function answer(form, button) {
  const card = form.closest(".question");
  const complaint = card.querySelector(".complaint");
  const body = new URLSearchParams(new FormData(form, button));
  let problem;
  form.ariaBusy = "true";
  latestRequest++; // an update that is on its way would show the question as it was
  try {
    const fresh = (await load(form.action, { method: "POST", body })).getElementById(card.id);
    problem = fresh.querySelector(".complaint").textContent;
    keepingStill(() => morphCard(card, fresh));
  } catch (error) {
    problem = `${causeOf(error)} What you typed is kept.`;
  }
  form.ariaBusy = null;
  Object.assign(complaint, { textContent: problem, hidden: !problem, role: problem ? "alert" : null });
  restoreDrafts();
}

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (form.ariaBusy || (form.dataset.confirm && !confirm(form.dataset.confirm))) return event.preventDefault();
  if (!form.closest(".question")) return;
  event.preventDefault();
  answer(form, event.submitter);
});

// Opening and closing a call

function showRow(row) {
  const list = row?.closest(".calls");
  if (!list) return;
  const [outer, inner] = [list, row].map((element) => element.getBoundingClientRect());
  if (inner.top < outer.top || inner.bottom > outer.bottom) list.scrollTop += inner.top - outer.top - outer.height / 2;
}

// Or a long timeline would turn its pages by itself, as the running call moves on.
function pinPage() {
  const [address, number] = [new URL(location), document.getElementById("timeline")?.dataset.page];
  if (number) address.searchParams.set("page", number);
  address.searchParams.delete("token"); // the cookie has taken over, and it should be in no bookmark or screenshot
  history.replaceState(null, "", address);
}

document.addEventListener("click", async (event) => {
  document.getElementById(event.target.closest("[data-shows]")?.dataset.shows)?.showModal();
  const link = event.target.closest("a[data-opens]");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  const [panel, closed] = [document.getElementById("panel"), document.getElementById(link.hash.slice(1))];
  history.replaceState(null, "", link.href.split("#")[0]);
  panel.ariaBusy = "true";
  await refresh("").catch(() => location.reload());
  panel.ariaBusy = null;
  pinPage();
  showRow(closed ?? document.querySelector(".call[aria-current]"));
  closed?.focus();
});

document.addEventListener("change", (event) => event.target.matches("[data-submits]") && event.target.form.submit());

pinPage();
const focus = document.querySelector("[data-focus]");
showRow(focus);
if (focus?.closest(".calls").scrollTop && !document.querySelector(".question")) focus.scrollIntoView({ block: "nearest" });
restoreDrafts();
keepFresh();
