// A vote counts only if the rater has seen the photo that it is for, so the buttons arrive disabled.
// They are never disabled again: a second vote from this page only replaces the first.
const PAUSE = 600; // Milliseconds after the photo appears. A double click or a double key press is quicker.
const form = document.querySelector("form.choices");

addEventListener("keydown", (event) => {
  if (event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  // On a French or a Persian keyboard, the keys in the place of 1, 2 and 3 type other characters.
  const keys = [event.key, event.code.replace("Digit", "")];
  [...document.querySelectorAll("[data-key]")].find((control) => keys.includes(control.dataset.key))?.click();
});

function wake() {
  form.querySelectorAll("button").forEach((button) => (button.disabled = false));
}

if (form) {
  const photo = document.querySelector("img");
  photo
    .decode()
    .then(
      () => setTimeout(wake, PAUSE),
      () => (document.querySelector("#failed").hidden = false),
    )
    .finally(() => (document.querySelector("#loading").hidden = true));

  // The address names this photo, so that the browser's Back returns to it, with its vote.
  const address = new URL(location);
  address.searchParams.set("item", form.elements.namedItem("item").value);
  history.replaceState(null, "", address);
}

// A page that the browser kept in memory would show the votes as they were then.
addEventListener("pageshow", (event) => event.persisted && location.reload());
