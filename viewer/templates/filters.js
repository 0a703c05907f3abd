
// Filters and the order of a list. They are kept in the address, so that Back and Reload restore them.

const asked = (name) => new URLSearchParams(location.search).get(name) ?? "";

function remember(values) {
  const address = new URL(location);
  for (const [name, value] of Object.entries(values)) {
    if (value) address.searchParams.set(name, value);
    else address.searchParams.delete(name);
  }
  history.replaceState(history.state, "", address);
}

function setUpFilters(form) {
  const list = document.getElementById(form.dataset.filters);
  const fields = all("[name]", form);
  const texts = new Map();
  const textOf = (item) =>
    texts.get(item) ?? texts.set(item, `${item.textContent} ${item.dataset.keywords ?? ""}`.toLowerCase()).get(item);
  const more = one("#show-all");
  let limit = asked("all") ? Infinity : Number(form.dataset.limit ?? Infinity);

  const passes = (item, { name, value }) =>
    name === "q"
      ? value.toLowerCase().split(/\s+/).every((word) => textOf(item).includes(word))
      : item.dataset[name].split("\n").includes(value);
  const apply = () => {
    const used = fields.filter((field) => field.value);
    let count = 0;
    for (const item of list.children) {
      const hidden = !used.every((field) => passes(item, field)) || ++count > limit;
      if (item.hidden !== hidden) item.hidden = hidden;
    }
    one("output", form).value = used.length ? `${count} of ${list.children.length}` : "";
    if (more) Object.assign(more, { hidden: count <= limit, textContent: `Show all ${count}` });
  };

  for (const field of fields) {
    field.value = asked(field.name);
    if (field.selectedIndex < 0) field.selectedIndex = 0;
  }
  form.addEventListener("input", () => {
    apply();
    remember(Object.fromEntries(fields.map((field) => [field.name, field.value])));
  });
  form.addEventListener("submit", (event) => event.preventDefault());
  one("input", form).addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !event.target.value) event.target.blur();
    if (event.key !== "Enter") return;
    event.preventDefault();
    one(":scope > :not([hidden]) [data-stop]", list)?.focus();
  });
  more?.addEventListener("click", () => {
    limit = Infinity;
    apply();
    remember({ all: "1" });
  });
  apply();
  return apply;
}

function setUpSorting(table, afterwards) {
  const body = table.tBodies[0];
  const { compare } = new Intl.Collator("en", { numeric: true });
  const headings = all("th:has(button)", table);
  const nameOf = (heading) => heading.textContent.split(",")[0].toLowerCase();
  const isNumeric = (heading) => "value" in body.rows[0].cells[heading.cellIndex].dataset;
  const unsorted = [...body.rows]; // Ties keep this order, so that the address alone decides the result.
  const sort = (heading, descending) => {
    for (const each of headings) each.ariaSort = null;
    heading.ariaSort = descending ? "descending" : "ascending";
    const keyOf = (cell) => cell.dataset.value ?? cell.textContent;
    const keyed = unsorted.map((row) => [keyOf(row.cells[heading.cellIndex]), row]);
    const order = isNumeric(heading) ? (a, b) => a - b : compare;
    keyed.sort(([a], [b]) => order(a, b) * (descending ? -1 : 1));
    for (const [, row] of keyed) body.append(row);
    afterwards();
  };
  for (const heading of headings) {
    one("button", heading).addEventListener("click", () => {
      sort(heading, heading.ariaSort ? heading.ariaSort === "ascending" : isNumeric(heading));
      remember({ sort: nameOf(heading), order: heading.ariaSort });
    });
    if (nameOf(heading) === asked("sort")) sort(heading, asked("order") === "descending");
  }
}

// A form would send its boxes in the list's order, and not in the order in which they were ticked.
function setUpChoosing(form, button) {
  const boxes = all("input", form);
  let chosen = (history.state?.chosen ?? []).flatMap((key) => boxes.filter((box) => box.value === key));
  const update = () => {
    for (const box of boxes) box.checked = chosen.includes(box);
    button.disabled = chosen.length !== 2;
    button.textContent = ["Choose two to compare", "Choose one more", "Compare"][chosen.length];
  };
  form.addEventListener("change", ({ target }) => {
    chosen = target.checked ? [...chosen, target].slice(-2) : chosen.filter((box) => box !== target);
    history.replaceState({ chosen: chosen.map((box) => box.value) }, "");
    update();
  });
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    location.assign(`${form.action}?${new URLSearchParams(chosen.map((box) => ["run", box.value]))}`);
  });
  addEventListener("pageshow", update);
  shortcuts.x = () => document.activeElement.closest("tr")?.querySelector("input")?.click();
  shortcuts.c = () => button.click();
}

// The server searches pairs, since they fill many pages. This marks what it found, and unfolds it.
function markFound(words) {
  const found = new Highlight();
  for (const couple of all(".couple")) {
    const texts = document.createTreeWalker(couple, NodeFilter.SHOW_TEXT);
    for (let node = texts.nextNode(); node && found.size < 5000; node = texts.nextNode()) {
      for (const word of words) {
        const at = node.data.toLowerCase().indexOf(word);
        if (at < 0) continue;
        found.add(new StaticRange({ startContainer: node, startOffset: at, endContainer: node, endOffset: at + word.length }));
        node.parentElement.closest("details")?.setAttribute("open", "");
      }
    }
  }
  CSS.highlights.set("found", found);
}

whenReady(() => {
  if (one("#pair-filters") && asked("q").trim()) markFound(asked("q").trim().toLowerCase().split(/\s+/));
  const form = one("[data-filters]");
  const apply = form && setUpFilters(form);
  if (!one("table.runs")) return;
  setUpSorting(one("table.runs"), apply);
  setUpChoosing(one("#chosen"), one("#compare"));
});
