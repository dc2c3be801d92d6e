"""A browser for the tests of the labelling page. PAGE_BROWSER=firefox runs them in an installed Firefox."""

import os
import shutil

import pandas as pd
import pytest


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    is_firefox = os.environ.get("PAGE_BROWSER") == "firefox"
    names = ["firefox", "firefox-esr"] if is_firefox else ["chromium", "chromium-browser"]
    path = next(filter(None, map(shutil.which, names)), None)
    if not path and "CI" not in os.environ:
        pytest.skip(f"needs {names[0]} on PATH")
    with sync_playwright() as playwright:
        if is_firefox:  # this channel drives an ordinary build, through WebDriver BiDi
            yield playwright.firefox.launch(channel="moz-firefox", executable_path=path)
        else:
            yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def start(browser, tmp_path):
    """Gives a function that starts the page on some texts, and returns its user."""
    from page import TEXTS, User

    user = User(browser.new_page(), tmp_path)

    def begin(classes=(), texts=TEXTS, **flags):
        pd.DataFrame({"text": texts}).to_csv(tmp_path / "in.csv", index=False)
        return user.start(classes, **flags)

    yield begin
    user.page.close()
    user.running.close()
    assert user.faults == []
