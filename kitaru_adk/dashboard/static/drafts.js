// What is typed into a question's form is kept in the browser until the question is settled, so that it outlasts a
// reload and a restart of the dashboard. A secret is never kept.

const PREFIX = "draft ";
const KEPT_MS = 7 * 24 * 3600 * 1000;
const restored = new WeakSet();

// An id can come again, in another store or after a deletion. The moment of asking tells those apart.
const keyOf = (card) => `${PREFIX}${card.id} ${card.querySelector("time").dateTime}`;
const fieldsOf = (form) => [...form.querySelectorAll("input:not([type=hidden], [type=password]), select, textarea")];

export function restoreDrafts() {
  for (const card of document.querySelectorAll(".question")) {
    const form = card.querySelector("form");
    if (card.matches(".settled")) localStorage.removeItem(keyOf(card));
    if (!form || restored.has(form)) continue;
    restored.add(form);
    const typed = JSON.parse(localStorage.getItem(keyOf(card)))?.typed ?? {};
    for (const field of fieldsOf(form)) field.value = typed[field.name] ?? field.value;
  }
}

document.addEventListener("input", ({ target: { form } }) => {
  const card = form?.closest(".question");
  if (!card) return;
  const secretNames = JSON.parse(form.dataset.secretNames);
  const harmless = fieldsOf(form).filter((field) => !secretNames.some((name) => field.value.includes(name)));
  const typed = Object.fromEntries(harmless.map((field) => [field.name, field.value]));
  localStorage.setItem(keyOf(card), JSON.stringify({ typed, at: Date.now() }));
});

for (const key of Object.keys(localStorage).filter((key) => key.startsWith(PREFIX))) {
  if (Date.now() - JSON.parse(localStorage.getItem(key)).at > KEPT_MS) localStorage.removeItem(key);
}
