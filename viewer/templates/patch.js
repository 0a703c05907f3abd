
// Copying the patch. It comes from the download's own bytes, since HTML would change the line ends in a text.

function patchText() {
  const bytes = Uint8Array.from(atob(one("#download").getAttribute("href").split(",")[1]), (each) => each.charCodeAt(0));
  return new TextDecoder("utf-8", { ignoreBOM: true }).decode(bytes);
}

async function copy(text, done) {
  try {
    await navigator.clipboard.writeText(text);
    one("#copied").value = done;
  } catch {
    one("#copied").value = "The browser does not let this page copy.";
  }
}

whenReady(() => {
  one("#copy-patch")?.addEventListener("click", () => copy(patchText(), "The patch is copied."));
  one("#copy-command")?.addEventListener("click", ({ currentTarget }) =>
    copy(currentTarget.textContent, "The command is copied."),
  );
  shortcuts.y = () => one("#copy-patch")?.click();
});
