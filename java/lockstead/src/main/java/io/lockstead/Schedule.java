package io.lockstead;

import java.util.HashMap;
import java.util.Map;
import java.util.Objects;

/** When to run a graph. Each setting returns a new one. */
public final class Schedule {
  private final Map<String, Object> fields;

  private Schedule(Map<String, Object> fields) {
    this.fields = fields;
  }

  /** A schedule in UTC. The expression has five fields, or six with the second first. */
  public static Schedule of(String cron, Graph graph) {
    return new Schedule(Map.of("cron", cron, "workflow", graph.fields));
  }

  /** Its IANA time zone, such as {@code Europe/Bucharest}. */
  public Schedule zone(String zone) {
    return with("zone", zone);
  }

  /** After an outage it runs every missed tick, and not only the latest. */
  public Schedule runAllMissed() {
    return with("missed", "all");
  }

  /** A tick starts a run even while the last one is still going. */
  public Schedule allowOverlap() {
    return with("overlap", "allow");
  }

  /** It also fires in environments other than {@code main}. */
  public Schedule inBranches() {
    return with("in_branches", true);
  }

  Object write(Json json) {
    return json.write(fields);
  }

  private Schedule with(String field, Object value) {
    Map<String, Object> changed = new HashMap<>(fields);
    changed.put(field, Objects.requireNonNull(value, field));
    return new Schedule(changed);
  }
}
