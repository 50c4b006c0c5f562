package io.lockstead;

import com.fasterxml.jackson.databind.JsonNode;
import java.util.Map;
import java.util.StringJoiner;
import java.util.stream.Stream;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;
import org.slf4j.event.Level;

/** Passes the Rust library's log to SLF4J. */
final class Logs {
  static final Logger LOG = LoggerFactory.getLogger("io.lockstead");

  private Logs() {}

  /** Tells the library which lines are wanted, so that it formats no others. */
  static void syncLevel() {
    Stream<Level> finestFirst = Stream.of(Level.TRACE, Level.DEBUG, Level.INFO, Level.WARN);
    Level level = finestFirst.filter(Logs::isEnabled).findFirst().orElse(Level.ERROR);
    Calls.run(new Request("SetLogLevel").with("level", level.name()));
  }

  private static boolean isEnabled(Level level) {
    return switch (level) {
      case TRACE -> LOG.isTraceEnabled();
      case DEBUG -> LOG.isDebugEnabled();
      case INFO -> LOG.isInfoEnabled();
      case WARN -> LOG.isWarnEnabled();
      case ERROR -> LOG.isErrorEnabled();
    };
  }

  static void forward() {
    while (true) {
      JsonNode line = Json.PLAIN.read(Native.nextLogLine(), JsonNode.class);
      String text = text(line.get("fields"));
      switch (Level.valueOf(line.get("level").asText())) {
        case TRACE -> LOG.trace("{}", text);
        case DEBUG -> LOG.debug("{}", text);
        case INFO -> LOG.info("{}", text);
        case WARN -> LOG.warn("{}", text);
        case ERROR -> LOG.error("{}", text);
      }
    }
  }

  /** Fields stay JSON, so that a lock's name cannot pass for a line of its own. */
  private static String text(JsonNode fields) {
    StringJoiner text = new StringJoiner(" ").add(fields.path("message").asText());
    for (Map.Entry<String, JsonNode> field : fields.properties()) {
      if (!field.getKey().equals("message")) {
        text.add(field.getKey() + "=" + field.getValue());
      }
    }
    return text.toString();
  }
}
