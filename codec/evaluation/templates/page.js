const box = document.getElementById("blind");
const clips = [...document.querySelectorAll(".clip")];
const players = [...document.querySelectorAll("audio")];

// The address says whether the page is blind, and each figure holds its place. Both outlive a reload.
function followAddress() {
  box.checked = location.hash === "#blind";
  document.body.classList.toggle("blind", box.checked);
  if (!box.checked) return;  // The blind order stays, so that a listener can see which version was which.
  for (const clip of clips) {
    clip.classList.remove("revealed");
    for (const figure of [...clip.querySelectorAll("figure")].sort((a, b) => a.dataset.place - b.dataset.place)) {
      figure.querySelector(".letter").textContent = `Version ${figure.dataset.place}`;
      clip.querySelector(".grid").append(figure);
    }
  }
  // A player that is muted, or part of the way through, would be recognised.
  for (const player of players) {
    Object.assign(player, { muted: false, volume: 1, playbackRate: 1 });
    player.load();
  }
}

function switchTo(player) {
  for (const other of players.filter(other => other !== player && !other.paused)) {
    if (other.closest(".clip") === player.closest(".clip")) player.currentTime = other.currentTime;
    other.pause();
  }
}

box.onchange = () => {
  history.replaceState(null, "", box.checked ? "#blind" : "#");
  followAddress();
};
window.onhashchange = followAddress;
for (const player of players) player.onplay = () => switchTo(player);
for (const clip of clips) clip.querySelector("button").onclick = () => clip.classList.add("revealed");
document.getElementById("reveal").onclick = () => clips.forEach(clip => clip.classList.add("revealed"));
followAddress();
