"""The `optax-ema` command."""

from optax_ema._command.messages import one_line_messages, progress_bar
from optax_ema._command.parser import parse


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    with one_line_messages():
        # Imported late, so that --help is quick and a missing package is one line too.
        from optax_ema._command import listing, verbs

        if (verb := options.pop("verb")) == "show":
            listing.show(**options)
            return
        with progress_bar() as progress:
            getattr(verbs, verb)(**options, progress=progress)
