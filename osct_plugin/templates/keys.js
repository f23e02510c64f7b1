// A vote counts only if the rater has seen the photo that it is for.
const PAUSE = 600; // Milliseconds after a vote. A double click or a double key press is quicker.
const form = document.querySelector("form.choices");

addEventListener("keydown", (event) => {
  if (event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  [...document.querySelectorAll("[data-key]")].find((control) => control.dataset.key === event.key)?.click();
});

if (form) {
  const photo = document.querySelector("img");
  const enable = (on) => form.querySelectorAll("button").forEach((button) => (button.disabled = !on));
  const sinceLastVote = Math.abs(Date.now() - sessionStorage.getItem("voted"));
  const pause = new Promise((resolve) => setTimeout(resolve, Math.max(0, PAUSE - sinceLastVote)));
  enable(false);
  Promise.all([photo.decode(), pause]).then(
    () => enable(true),
    () => (document.querySelector("#failed").hidden = false),
  );

  let sent = false;
  form.addEventListener("submit", (event) => {
    if (sent) event.preventDefault();
    sent = true;
    sessionStorage.setItem("voted", Date.now());
  });

  // The address names this photo, so that the browser's Back returns to it, with its vote.
  const address = new URL(location);
  address.searchParams.set("item", form.elements.namedItem("item").value);
  history.replaceState(null, "", address);
}

// A page that the browser kept in memory would show the votes as they were then.
addEventListener("pageshow", (event) => event.persisted && location.reload());
