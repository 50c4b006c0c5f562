package io.lockstead;

import com.fasterxml.jackson.databind.JsonNode;
import java.time.Instant;
import java.util.Optional;

/**
 * A schedule at one time.
 *
 * @param name its name
 * @param cron its cron expression
 * @param zone its time zone
 * @param paused whether it is paused
 * @param next its next tick, unless it is paused or does not fire in this environment
 * @param last the last tick that started a run
 * @param lastRun that run's id
 */
public record ScheduleStatus(
    String name,
    String cron,
    String zone,
    boolean paused,
    Optional<Instant> next,
    Optional<Instant> last,
    Optional<String> lastRun) {
  static ScheduleStatus of(JsonNode schedule) {
    return new ScheduleStatus(
        schedule.get("name").asText(),
        schedule.get("cron").asText(),
        schedule.get("zone").asText(),
        schedule.get("paused").asBoolean(),
        time(schedule.get("next_ms")),
        time(schedule.get("last_ms")),
        Optional.ofNullable(schedule.get("last_run").textValue()));
  }

  private static Optional<Instant> time(JsonNode millis) {
    return millis.isNumber()
        ? Optional.of(Instant.ofEpochMilli(millis.asLong()))
        : Optional.empty();
  }
}
