package io.lockstead;

import com.fasterxml.jackson.databind.JsonNode;
import java.util.ArrayList;
import java.util.List;
import java.util.Locale;
import java.util.Optional;

/**
 * A run at one time.
 *
 * @param id its id
 * @param state how it stands
 * @param tasks its tasks, each after its parents
 */
public record RunStatus(String id, State state, List<TaskStatus> tasks) {
  /** How a run stands. */
  public enum State {
    /** Some task has yet to end. */
    RUNNING,
    /** Every task succeeded, or failed in a way that lets the run continue. */
    SUCCEEDED,
    /** A task failed and stopped it. */
    FAILED,
    /** All else is done, and a parked task waits for somebody to retry the run. */
    PARKED,
    /** Somebody cancelled it. */
    CANCELLED,
    /** Its records cannot be read. */
    DAMAGED
  }

  /** How a task stands. */
  public enum TaskState {
    /** For its parents. */
    WAITING,
    /** For its delay or its backoff. */
    DELAYED,
    /** For a worker. */
    READY,
    /** A worker has it. */
    RUNNING,
    /** It has succeeded, and waits for its sub-runs. */
    JOINING,
    /** It has a result. */
    SUCCEEDED,
    /** It has no attempts left, or asked for none. */
    FAILED,
    /** Its worker was lost in its last attempt, so nobody knows what that did. */
    PARKED,
    /** The run stopped first, or a parent is parked. */
    SKIPPED,
    /** The run was cancelled first. */
    CANCELLED
  }

  /**
   * A task at one time.
   *
   * @param id its id
   * @param state how it stands
   * @param attempts how often it has been claimed
   * @param error why its last attempt failed
   */
  public record TaskStatus(String id, TaskState state, int attempts, Optional<String> error) {}

  static RunStatus of(Reply reply) {
    return from(reply.next(JsonNode.class));
  }

  static RunStatus from(JsonNode run) {
    List<TaskStatus> tasks = new ArrayList<>();
    for (JsonNode task : run.get("tasks")) {
      tasks.add(
          new TaskStatus(
              task.get("id").asText(),
              TaskState.valueOf(state(task)),
              task.get("attempts").asInt(),
              Optional.ofNullable(task.get("error").textValue())));
    }
    return new RunStatus(run.get("id").asText(), State.valueOf(state(run)), List.copyOf(tasks));
  }

  private static String state(JsonNode status) {
    return status.get("state").asText().toUpperCase(Locale.ROOT);
  }
}
