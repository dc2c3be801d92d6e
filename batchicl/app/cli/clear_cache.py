"""The `clear-cache` command, which deletes what is cached of users' texts. Models stay."""

from argparse import ArgumentParser, Namespace

from batchicl.app.cli.flags import Command, OneFile


def add_flags(parser: ArgumentParser) -> None:
    """Add the flags of `clear-cache`."""
    parser.add_argument("--cache-dir", action=OneFile, help="as it was given to other commands")


def run(flags: Namespace) -> None:
    """Delete the cached features, the answers of models and teachers, and unfinished jobs."""
    from batchicl.utils.disk_cache import DiskCache

    cache = DiskCache(flags.cache_dir)
    cache.clear()
    print(f"Cleared {cache.root}.")


CLEAR_CACHE = Command(
    "Delete what is cached of your texts: features, answers (a teacher's too) and unfinished jobs. Models stay.",
    "",
    "cache_dir",
    add_flags,
    run,
)
