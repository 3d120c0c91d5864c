"""Opens a page in headless Chromium, and reports what that has made of it."""

import json
import re
import shutil
import subprocess
from html import unescape

from support import launch

# The page is in a frame, so that it needs no script of its own.
_INSPECTOR = """<iframe src="{}" width=1100 height=900></iframe><script>
onload = () => {{
  const page = frames[0].document, all = selector => [...page.querySelectorAll(selector)];
  const box = one => one.getBoundingClientRect();
  const isInside = one => {{
    const own = box(one), frame = box(one.closest("svg"));
    return own.left >= frame.left - 1 && own.right <= frame.right + 1
      && own.top >= frame.top - 1 && own.bottom <= frame.bottom + 1;
  }};
  document.body.textContent = JSON.stringify({{
    text: page.body.innerText,
    verdict: page.querySelector("h1").innerText,
    tags: [...new Set(all("*").map(one => one.localName))],
    links: all("[src], [href]").length,
    overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
    clipped: all("svg > :not(title)").filter(one => !isInside(one)).map(one => one.outerHTML),
    bars: all("rect").map(one => box(one).width),
    plots: all("svg").map(one => one.textContent),
  }});
}};
</script>"""


def open_page(path):
    """Return what Chromium shows, and check that the page is self-contained and not cut off."""
    browser = shutil.which("chromium-headless-shell") or shutil.which("chromium")
    launch.need(browser, "Chromium")
    inspector = path.with_name("inspector.html")
    inspector.write_text(_INSPECTOR.format(path.as_uri()))
    flags = "--headless", "--no-sandbox", "--allow-file-access-from-files", "--dump-dom"
    command = [browser, *flags, f"--user-data-dir={path.parent}/profile", inspector.as_uri()]
    dom = launch.succeed(command, stderr=subprocess.DEVNULL)
    seen = json.loads(unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1]))
    assert (seen["links"], seen["overflows"], seen["clipped"]) == (0, False, [])
    assert not {"script", "img", "iframe", "u"} & {*seen["tags"]}
    return seen
