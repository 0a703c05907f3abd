// What a page states, as questions. With `index`, that fact is scrolled into view, and with `wording` it is changed.
({ kind, index, wording }) => {
  const MOST_FACTS = 200;
  const isField = (element) => element.tagName === "INPUT";
  const text = (element) => (isField(element) ? element.value : element.innerText).replace(/\s+/g, " ").trim();
  const label = (element) => text(element).replace(/\s*[:*]+$/, "");
  const all = (selector) => [...document.querySelectorAll(selector)];

  const readable = (element) => {
    if (!element || !text(element) || text(element).length > 40) return false;
    const box = element.getBoundingClientRect();
    const onScreen = box.left >= 0 && box.top >= 0 && box.right <= innerWidth && box.bottom <= innerHeight;
    const onTop = element.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2));
    const shown = element.checkVisibility({ opacityProperty: true, visibilityProperty: true });
    return onScreen && onTop && shown && element.scrollWidth <= element.clientWidth + 1;
  };

  // Each gives [the element, the elements that its question names, the question, its peers].
  const finders = {
    "page-table": () =>
      all("table")
        .filter((table) => table.rows[0]?.querySelector("th"))
        .filter((table) => ![...table.querySelectorAll("td, th")].some((cell) => cell.colSpan * cell.rowSpan > 1))
        .flatMap((table) => {
          const [head, ...rows] = table.rows;
          return rows.flatMap((row) =>
            [...row.cells].slice(1, head.cells.length).map((cell) => {
              const [column, name] = [head.cells[cell.cellIndex], row.cells[0]];
              const question = `In the table, what is under "${label(column)}" in the row "${label(name)}"?`;
              return [cell, [column, name], question, rows.map((other) => other.cells[cell.cellIndex])];
            }),
          );
        }),
    "page-form": () =>
      all("input")
        .filter((field) => ["text", "number", "email", "tel", "url", "search"].includes(field.type))
        .filter((field) => field.labels.length)
        .map((field) => [field, [field.labels[0]], `What is in the field "${label(field.labels[0])}"?`, []]),
    "page-list": () =>
      all("dt + dd").map((value) => {
        const name = value.previousElementSibling;
        return [value, [name], `What value is shown for "${label(name)}"?`, []];
      }),
    "page-heading": () => all("h1").map((heading) => [heading, [], "What is the page's main heading?", all("nav a")]),
  };

  const onlyText = (element) => {
    const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
    const nodes = [];
    while (walker.nextNode()) if (walker.currentNode.data.trim()) nodes.push(walker.currentNode);
    return nodes.length === 1 ? nodes[0] : null;
  };

  const found = finders[kind]();
  const asked = new Map();
  for (const [, , question] of found) asked.set(question, (asked.get(question) ?? 0) + 1);
  const show = ([element, names]) => {
    element.scrollIntoView({ block: "center", behavior: "instant" });
    return [element, ...names].every(readable);
  };
  if (index === undefined) {
    return found.slice(0, MOST_FACTS).flatMap((fact, place) => {
      const [element, , question, peers] = fact;
      const usable = asked.get(question) === 1 && (isField(element) || onlyText(element)) && show(fact);
      return usable ? [[place, question, text(element), peers.filter(readable).map(text)]] : [];
    });
  }
  const [element, names] = found[index];
  if (wording === undefined) return show(found[index]);
  if (isField(element)) element.value = wording;
  else onlyText(element).data = wording;
  return [element, ...names].every(readable) && text(element) === wording;
}
