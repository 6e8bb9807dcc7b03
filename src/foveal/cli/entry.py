"""Where the `foveal` command starts. It imports nothing until it can catch Ctrl-C."""


def main() -> None:
    try:
        from foveal.cli.exits import run_interruptibly

        run_interruptibly(_run_command)
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def _run_command() -> None:
    import sys

    from foveal.cli.main import main

    if sys.platform == "win32":
        from foveal.cli.windows import adapt_process

        adapt_process()
    main()
