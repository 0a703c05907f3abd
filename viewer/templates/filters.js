
// Filters for a table of runs or a timeline. They are kept in the address, so that Back and Reload restore them.

function setUpFilters(form) {
  const list = document.getElementById(form.dataset.filters);
  const fields = all("[name]", form);
  const texts = new Map();
  const textOf = (item) => texts.get(item) ?? texts.set(item, item.textContent.toLowerCase()).get(item);
  const more = one("#show-all");
  let limit = Number(form.dataset.limit ?? Infinity);

  const passes = (item, { name, value }) =>
    name === "q"
      ? value.toLowerCase().split(" ").every((word) => textOf(item).includes(word))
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
    return used;
  };

  const asked = new URLSearchParams(location.search);
  for (const field of fields) {
    field.value = asked.get(field.name) ?? "";
    if (field.selectedIndex < 0) field.selectedIndex = 0;
  }
  form.addEventListener("input", () => {
    const address = new URL(location);
    address.search = new URLSearchParams(apply().map((field) => [field.name, field.value]));
    history.replaceState(null, "", address);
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
  });
  apply();
  return apply;
}

function setUpSorting(table, afterwards) {
  const body = table.tBodies[0];
  const { compare } = new Intl.Collator("en", { numeric: true });
  for (const heading of all("th:has(button)", table)) {
    one("button", heading).addEventListener("click", () => {
      const cellOf = (row) => row.cells[heading.cellIndex];
      const numeric = "value" in cellOf(body.rows[0]).dataset;
      const descending = heading.ariaSort ? heading.ariaSort === "ascending" : numeric;
      for (const each of all("th", table)) each.ariaSort = null;
      heading.ariaSort = descending ? "descending" : "ascending";
      const keyed = [...body.rows].map((row) => [cellOf(row).dataset.value ?? cellOf(row).textContent, row]);
      keyed.sort(([a], [b]) => (numeric ? a - b : compare(a, b)) * (descending ? -1 : 1));
      for (const [, row] of keyed) body.append(row);
      afterwards();
    });
  }
}

function setUpChoosing(form, button) {
  let chosen = [];
  const update = () => {
    const ticked = all("input:checked", form);
    chosen = [...new Set([...chosen.filter((box) => box.checked), ...ticked])];
    if (chosen.length > 2) chosen.shift().checked = false;
    button.disabled = chosen.length !== 2;
    button.textContent = ["Choose two to compare", "Choose one more", "Compare"][chosen.length];
  };
  form.addEventListener("change", update);
  addEventListener("pageshow", update);
  shortcuts.x = () => document.activeElement.closest("tr")?.querySelector("input")?.click();
  shortcuts.c = () => button.click();
}

whenReady(() => {
  const form = one("[data-filters]");
  const apply = form && setUpFilters(form);
  if (!one("table.runs")) return;
  setUpSorting(one("table.runs"), apply);
  setUpChoosing(one("#chosen"), one("#compare"));
});
