"""Where a chat teacher's texts go, and which key goes with them."""

import ipaddress
import os
import re

import httpx2

# The key is read from this variable unless the user names another. No other program sets it, so it cannot hold a key
# that was meant for another service, as OPENAI_API_KEY would.
KEY_VARIABLE = "BATCHICL_TEACHER_KEY"
# A word in a server's message is hidden if it shares this many characters with the key. Servers echo parts of keys.
_TELLING_CHARACTERS = 6
# A message quotes this many characters of a server's, which is room for two or three sentences.
_QUOTED_CHARACTERS = 300
_EXAMPLE = "http://localhost:8080/v1"


class ChatAddress:
    """An address is the URL that the user named, and the name of the variable with its key. It never holds the key.

    No error repeats a URL or a variable's name that it refuses, since either may be a key in the wrong place.
    """

    def __init__(self, base_url: str, key_variable: str | None) -> None:
        self.url = _checked_url(base_url)
        if key_variable is not None and not os.environ.get(key_variable, "").strip():
            raise ValueError(
                "The environment variable that you named for the teacher's key is not set. api_key_env and "
                "--teacher-key-env take the name of a variable, such as OPENAI_API_KEY, and never the key itself."
            )
        self.key_variable = key_variable or KEY_VARIABLE
        self.read_key()

    @property
    def is_local(self) -> bool:
        """This is true if the address is that of this machine."""
        host = httpx2.URL(self.url).host.removesuffix(".")
        try:
            number = ipaddress.ip_address(host)
        except ValueError:
            return host == "localhost"
        return number.is_loopback or number.is_unspecified

    @property
    def is_encrypted(self) -> bool:
        """This is true for an https address."""
        return self.url.startswith("https:")

    @property
    def allows_proxy(self) -> bool:
        """A proxy of the environment may carry only encrypted requests that leave the machine. It could read others."""
        return self.is_encrypted and not self.is_local

    def describe(self) -> str:
        """Return the URL, and whether texts that are sent to it leave the machine."""
        if self.is_local:
            return f"{self.url}, on this machine"
        return f"{self.url}, outside this machine{'' if self.is_encrypted else ' and without encryption'}"

    def read_key(self) -> str:
        """Return the key from the environment, or an empty string if there is none."""
        key = os.environ.get(self.key_variable, "").strip()
        if not re.fullmatch(r"[!-~]*", key):
            raise ValueError(f"The key in {self.key_variable} has a space or a character that no key has.")
        return key

    def quote(self, message: str) -> str:
        """Return the start of a server's message, on one line and with no part of the key."""
        key = self.read_key()
        size = min(len(key), _TELLING_CHARACTERS)
        parts = {key[start : start + size] for start in range(len(key) - size + 1)} if key else set()
        words = message.split(maxsplit=_QUOTED_CHARACTERS)[:_QUOTED_CHARACTERS]
        shown = " ".join("[key]" if any(part in word for part in parts) else word for word in words)
        return "".join(filter(str.isprintable, shown[:_QUOTED_CHARACTERS]))


def _checked_url(base_url: str) -> str:
    """Return the URL in its usual spelling. That of the endpoint itself, as people paste it, is cut to its base."""
    if not isinstance(base_url, str) or not base_url.strip():
        raise ValueError(f"A teacher has no default address. Name one, such as {_EXAMPLE}.")
    if set(base_url) & set("@?#"):
        raise ValueError(
            "The teacher's address must have no user name, password or query, since it is shown in messages. "
            f"Put any key in the environment variable {KEY_VARIABLE}."
        )
    try:
        url = httpx2.URL(base_url.strip())
    except httpx2.InvalidURL:
        url = httpx2.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise ValueError(f"The teacher's address must be a URL that starts with http:// or https://, like {_EXAMPLE}.")
    return str(url).rstrip("/").removesuffix("/chat/completions")
