
// Choosing a hunk lights its citations in the timeline, and copies those observations into the pane beside it.

const CONTEXT_LINES = 3;

function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

// Returns the calls that now hold something lit.
function light(numbers) {
  const wanted = new Set(numbers.split(" "));
  const calls = new Set();
  for (const each of all("#steps .observation .lit")) each.classList.remove("lit");
  for (const each of all("#steps [data-evidence]")) {
    if (!each.dataset.evidence.split(" ").some((number) => wanted.has(number))) continue;
    each.classList.add("lit");
    each.closest(".lines > div")?.classList.add("lit");
    calls.add(each.closest(".call"));
  }
  return [...calls];
}

function foldUnlit(lines) {
  const rows = [...lines.children];
  const isNear = (at) =>
    rows.slice(Math.max(0, at - CONTEXT_LINES), at + CONTEXT_LINES + 1).some((row) => row.classList.contains("lit"));
  const stretches = [[]];
  rows.forEach((row, at) => (isNear(at) ? stretches.push([]) : stretches.at(-1).push(row)));
  for (const stretch of stretches.filter((each) => each.length > 2)) {
    const gap = element("button", "gap", `${stretch.length} more lines`);
    stretch[0].before(gap);
    for (const row of stretch) row.remove();
    gap.addEventListener("click", () => {
      gap.replaceWith(...stretch);
      stretch[0].tabIndex = -1;
      stretch[0].focus({ preventScroll: true });
    });
  }
}

// A small part of a large image is also shown enlarged.
function closeUps(picture) {
  const whole = picture.viewBox.baseVal;
  return all(".region.lit .edge", picture).flatMap((edge) => {
    const [x, y, width, height] = ["x", "y", "width", "height"].map((name) => edge[name].baseVal.value);
    if (width * height > (whole.width * whole.height) / 10) return [];
    const copy = picture.cloneNode(true);
    const margin = Math.min(width, height) / 4 + 4;
    copy.classList.add("close-up");
    copy.setAttribute("aria-label", "The cited region, enlarged");
    copy.setAttribute("viewBox", [x - margin, y - margin, width + 2 * margin, height + 2 * margin].join(" "));
    copy.setAttribute("width", (140 * (width + 2 * margin)) / (height + 2 * margin));
    return [copy];
  });
}

function excerpt(call) {
  const head = element("div", "head");
  head.append(...all("summary > :is(.id, .tool, .caption)", call).map((part) => part.cloneNode(true)));
  head.append(Object.assign(element("a", "", "In the timeline"), { href: `#${call.id}` }));
  const observation = one(".observation", call).cloneNode(true);
  all(".lines", observation).forEach(foldUnlit);
  for (const picture of all(".picture", observation)) picture.after(...closeUps(picture));
  const card = element("div", "card");
  card.append(head, observation);
  return card;
}

function reveal(id) {
  const call = document.getElementById(id);
  if (!call?.matches(".call")) return;
  call.closest(".step").hidden = false;
  call.open = true;
  call.scrollIntoView();
  one("summary", call).focus({ preventScroll: true });
  const observation = one(".observation", call);
  const lit = one(".lit", observation);
  if (!lit) return;
  observation.scrollTop += lit.getBoundingClientRect().top - observation.getBoundingClientRect().top - 100;
  lit.scrollIntoView({ block: "nearest" });
}

function setUpHunks(pane) {
  const narrow = matchMedia("(width < 60rem)");
  // Level with the hunk, unless that would push it off the screen or past the last hunk.
  const place = () => {
    const hunk = one(".hunk.chosen");
    pane.style.marginTop = "";
    if (narrow.matches) return hunk.after(pane);
    one(".review").append(pane);
    const column = hunk.parentElement.getBoundingClientRect();
    const top = Math.min(hunk.getBoundingClientRect().top, Math.min(innerHeight, column.bottom) - pane.offsetHeight);
    pane.style.marginTop = `${Math.max(0, top - column.top)}px`;
  };
  const choose = (hunk) => {
    const calls = light(hunk.dataset.lights);
    if (hunk.matches(".chosen")) return;
    const top = hunk.getBoundingClientRect().top;
    for (const each of [...all(".hunk.chosen"), hunk]) {
      each.classList.toggle("chosen", each === hunk);
      one("button", each).ariaPressed = each === hunk;
    }
    const nothing = hunk.dataset.lights ? "What this hunk cites is not in what the model was shown." : pane.dataset.nothing;
    pane.replaceChildren(...(calls.length ? calls.map(excerpt) : [element("p", "empty", nothing)]));
    pane.hidden = false;
    place();
    pane.scrollTop = 0;
    scrollBy(0, hunk.getBoundingClientRect().top - top); // On a phone, the pane has just left the space above.
  };
  for (const hunk of all(".hunk")) {
    hunk.addEventListener("click", (event) => event.target.closest("a") || choose(hunk));
    hunk.addEventListener("focusin", (event) => event.target.matches(":focus-visible") && choose(hunk));
  }
  narrow.addEventListener("change", place);
  pane.addEventListener("click", () => light(one(".hunk.chosen").dataset.lights));
  shortcuts.o = () => one("a", pane)?.click();
  choose(one(".hunk"));
}

whenReady(() => {
  if (!one("#steps")) return;
  if (one("#evidence")) setUpHunks(one("#evidence"));
  document.addEventListener("click", (event) => {
    const link = event.target.closest('a[href^="#at-"]');
    if (!link) return;
    if (link.dataset.lights) light(link.dataset.lights);
    event.preventDefault();
    history.pushState(null, "", link.hash); // So that Back returns to the hunk.
    reveal(link.getAttribute("href").slice(1));
  });
  one("#unfold")?.addEventListener("click", ({ target }) => {
    const open = target.textContent === "Open all";
    for (const call of all("#steps .call")) call.open = open;
    target.textContent = open ? "Close all" : "Open all";
  });
  reveal(location.hash.slice(1));
});
