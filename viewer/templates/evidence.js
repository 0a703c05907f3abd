
// Choosing a hunk lights its citations in the timeline, and copies those observations into the pane beside it.

const CONTEXT_LINES = 3;
const BAR = 48;
const MARGIN = 24;
const LEAST_OF_A_HUNK = 120; // The pixels at the top of a chosen hunk that its evidence never covers.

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

// It is headed by the files and lines that the hunk's quotes show, or by its call if they are not known.
function excerpt(call, hunk) {
  const head = element("div", "head");
  const parts = all(":scope > summary > :is(.id, .tool, .caption)", call).map((part) => part.cloneNode(true));
  const places = new Set(all(`a[href="#${call.id}"] + .place`, hunk).map((place) => place.textContent));
  const path = [...places].join(", ");
  const caption = parts.at(-1).textContent;
  const repeatsPath = path.startsWith(caption.split(" ")[0]);
  if (path) head.append(parts[0], element("span", "path", path), element("span", "heading", repeatsPath ? "" : caption));
  else head.append(...parts);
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

const firstLit = (pane) => one("mark.lit, .region.lit", pane);

function scrollToLit(pane) {
  pane.scrollTop = 0;
  const lit = firstLit(pane)?.getClientRects()[0];
  const box = pane.getBoundingClientRect();
  if (lit && lit.bottom > box.bottom) pane.scrollTop = lit.top - box.top - Math.max(0, box.height - lit.height) / 2;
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
    pane.replaceChildren(...(calls.length ? calls.map((call) => excerpt(call, hunk)) : [element("p", "empty", nothing)]));
    pane.hidden = false;
    place();
    scrollBy(0, hunk.getBoundingClientRect().top - top); // On a phone, the pane has just left the space above.
    scrollToLit(pane);
  };
  // In a narrow window, a pinned pane stays at the bottom of the screen for as long as its hunk is on it.
  const show = (hunk) => {
    choose(hunk);
    pane.classList.add("pinned");
    scrollToLit(pane);
    const least = Math.min(hunk.offsetHeight, LEAST_OF_A_HUNK);
    hunk.parentElement.style.setProperty("--uncovered", `${least}px`);
    const lit = firstLit(pane) ?? pane;
    const box = lit.getClientRects()[0];
    const { top, height } = hunk.getBoundingClientRect();
    const ofHunk = Math.min(height, Math.max(least, innerHeight - pane.offsetHeight - 2 * MARGIN - BAR));
    const lowest = narrow.matches ? top + ofHunk + pane.offsetHeight : Math.min(box.bottom, box.top + innerHeight / 2);
    scrollBy(0, Math.max(0, lowest + MARGIN - innerHeight));
    if (!narrow.matches) lit.scrollIntoView({ block: "nearest" });
  };
  for (const hunk of all(".hunk")) {
    // A click that ends a selection of text must not move the page.
    hunk.addEventListener("click", (event) => event.target.closest("a") || (getSelection().isCollapsed ? show : choose)(hunk));
    hunk.addEventListener("focusin", (event) => event.target.matches(":focus-visible") && show(hunk));
  }
  for (const link of all(".files a")) link.addEventListener("click", () => setTimeout(show, 0, one(link.hash)));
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
