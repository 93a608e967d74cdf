"""Where options come from besides the command line, which wins over both."""

from cyclopts import App, ArgumentCollection, config

_FILE_OPTIONS = {"--config", "--recipe"}
_KAFKA_COMMANDS = {"serve", "feed", "tail", "erase", "dead-letters", "compare"}


def settings_from_environment(app: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
    if _KAFKA_COMMANDS.intersection(commands):
        config.Env("FOLDSTREAM_", command=False)(app, commands, arguments)


def settings_from_file(app: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
    for argument in arguments:
        if _FILE_OPTIONS.intersection(argument.names) and argument.tokens:
            source = config.Toml(argument.tokens[0].value, must_exist=True, use_commands_as_keys=False)
            source(app, commands, arguments)
