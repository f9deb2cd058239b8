"""Command lines for the Java programs that `run` has installed."""

from pathlib import Path

SUITE = Path(__file__).resolve().parents[1]
BUILD = SUITE.parents[2] / "target/ci/kafka"

# Several JVMs share two cores, and none lives long enough to repay the optimising compiler.
FLAGS = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData", "-Xmx512m"]


def java(scratch: Path, main: str, *properties: str, project: str = "java") -> list[str]:
    """Codecs unpack native libraries into `scratch`, which a killed JVM would leave behind."""
    classpath = [BUILD / project / "classes", SUITE / project / "src", BUILD / project / "lib/*"]
    defaults = [
        f"java.io.tmpdir={scratch}",
        "file.encoding=UTF-8",
        "org.slf4j.simpleLogger.defaultLogLevel=warn",
        "org.slf4j.simpleLogger.showDateTime=true",
    ]
    definitions = [f"-D{definition}" for definition in [*defaults, *properties]]
    return ["java", *FLAGS, *definitions, "-cp", ":".join(map(str, classpath)), main]


def tool(scratch: Path, name: str) -> list[str]:
    """What the `kafka-*.sh` script for this class runs."""
    return java(scratch, f"org.apache.kafka.tools.{name}")


def write_properties(path: Path, settings: dict[str, object]) -> Path:
    path.write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
    return path
