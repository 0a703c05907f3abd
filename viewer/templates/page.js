"use strict";
// The theme and the keys. Scripts here only move what the templates wrote, and never turn text into markup.

const one = (selector, within = document) => within.querySelector(selector);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const whenReady = (work) => document.addEventListener("DOMContentLoaded", work);
const shortcuts = {};

function setTheme(theme) {
  try {
    theme ??= localStorage.getItem("ctxagent-theme");
    if (theme) localStorage.setItem("ctxagent-theme", theme);
  } catch {
    // A browser may deny a file its storage. The choice then lasts for this page.
  }
  if (theme) document.documentElement.dataset.theme = theme;
}

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  setTheme((document.documentElement.dataset.theme ?? system) === "dark" ? "light" : "dark");
}

function moveFocus(direction) {
  const here = document.activeElement;
  const stops = all("[data-stop]").filter((stop) => stop.checkVisibility());
  const side = direction > 0 ? Node.DOCUMENT_POSITION_FOLLOWING : Node.DOCUMENT_POSITION_PRECEDING;
  const start = here === document.body ? (one(".chosen [data-stop]") ?? here) : here;
  const beyond = stops.filter((stop) => start.compareDocumentPosition(stop) & side);
  const next = beyond.at(direction > 0 ? 0 : -1);
  const block = next?.closest(".hunk, .couple");
  const fits = block?.offsetHeight < innerHeight - 100;
  (block ?? next)?.scrollIntoView({ block: block && !fits ? "start" : "nearest" });
  next?.focus({ preventScroll: true });
}

function goToSection(number) {
  const section = all("main > section")[number - 1];
  if (!section) return;
  section.tabIndex = -1;
  section.focus({ preventScroll: true });
  section.scrollIntoView();
}

setTheme();
whenReady(() => {
  one("#theme").addEventListener("click", switchTheme);
  one("#show-keys").addEventListener("click", () => one("#keys").showModal());
  Object.assign(shortcuts, {
    j: () => moveFocus(1),
    k: () => moveFocus(-1),
    t: switchTheme,
    "/": () => one("input[type=search]")?.focus(),
    "?": () => one("#keys").showModal(),
  });
  for (const number of [1, 2, 3, 4, 5, 6]) shortcuts[number] = () => goToSection(number);
  document.addEventListener("keydown", (event) => {
    const busy = event.target.matches("input[type=search], select") || one("#keys").open;
    if (busy || event.ctrlKey || event.metaKey || event.altKey || !shortcuts[event.key]) return;
    event.preventDefault();
    shortcuts[event.key]();
  });
});
