// One gesture is one action. The second half of a double click must press nothing, although the page may have been
// replaced since the first; nor may a click land on something that an update has only just moved under the pointer.

const GESTURE_MS = 1000; // longer than the slowest double click that a system allows
const REACTION_MS = 600;
const RESTING_MS = 5000;
const SAME_SPOT_PX = 8;
const KEY = "quiet-spot"; // in sessionStorage, which outlasts the page
const CONTROLS = "button, a[href]";

let pointer = null;

function hush({ x, y }, duration) {
  sessionStorage.setItem(KEY, JSON.stringify({ x, y, until: Date.now() + duration }));
}

function isQuiet({ x, y }) {
  const spot = JSON.parse(sessionStorage.getItem(KEY));
  return spot !== null && Date.now() < spot.until && Math.hypot(x - spot.x, y - spot.y) <= SAME_SPOT_PX;
}

export function pointerRestsOn(element) {
  return pointer !== null && Date.now() - pointer.at < RESTING_MS && element.matches(":hover");
}

// Makes a change, after which a button that has come under the pointer cannot be pressed for a moment.
export function keepingStill(change) {
  const pointedAt = () => pointer && document.elementFromPoint(pointer.x, pointer.y)?.closest("form[method=post] button");
  const before = pointedAt();
  change();
  const after = pointedAt();
  if (after && after !== before && !isQuiet(pointer)) hush(pointer, REACTION_MS);
}

addEventListener("pointermove", (event) => {
  pointer = { x: event.x, y: event.y, at: Date.now() };
  if (!isQuiet(pointer)) sessionStorage.removeItem(KEY);
});
addEventListener("input", () => sessionStorage.removeItem(KEY));

addEventListener(
  "click",
  (event) => {
    const control = event.target.closest(CONTROLS);
    if (!control || event.detail === 0) return; // 0 is the keyboard
    if (isQuiet(event)) {
      event.preventDefault();
      event.stopImmediatePropagation();
    } else if (control.matches("form[method=post] button, [data-shows]")) {
      hush(event, GESTURE_MS);
    }
  },
  { capture: true },
);
