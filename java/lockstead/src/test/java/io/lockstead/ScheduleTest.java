package io.lockstead;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.time.Instant;
import java.util.List;
import java.util.Optional;
import java.util.concurrent.CompletableFuture;
import org.junit.jupiter.api.Test;

class ScheduleTest {
  private static final Graph GRAPH = Graph.of(Task.of("only", "t").input(1));

  @Test
  void aTickStartsARunThatSeesItsTime() {
    try (Store store = Store.open("memory:")) {
      Workflows workflows = store.service("reports").workflows();
      assertThrows(
          InvalidException.class, () -> workflows.schedule("s", Schedule.of("soon", GRAPH)));
      workflows.schedule("s", Schedule.of("* * * * * *", GRAPH).zone("Europe/Bucharest"));
      Instant next = workflows.schedules().get(0).next().orElseThrow();
      CompletableFuture<Optional<Instant>> seen = new CompletableFuture<>();
      workflows
          .worker()
          .handle("t", 1, Integer.class, (attempt, input) -> seen.complete(attempt.scheduledFor()))
          .start();
      assertTrue(seen.join().orElseThrow().compareTo(next) >= 0);

      workflows.pauseSchedule("s");
      ScheduleStatus paused = workflows.schedules().get(0);
      assertTrue(paused.paused() && paused.next().isEmpty() && paused.lastRun().isPresent());
      workflows.resumeSchedule("s");
      workflows.removeSchedule("s");
      assertEquals(List.of(), workflows.schedules());
    }
  }

  @Test
  void runsAreListedByStateInPages() {
    try (Store store = Store.open("memory:")) {
      Workflows workflows = store.service("reports").workflows();
      workflows.submit("later", GRAPH.startAt(Instant.parse("2999-01-01T00:00:00Z")));
      for (String id : List.of("a", "b", "c")) {
        workflows.submit(id, GRAPH).cancel();
      }
      RunQuery cancelled =
          workflows.runs().state(RunStatus.State.CANCELLED).endedSince(Instant.EPOCH);
      Page<RunStatus> first = cancelled.page(2);
      Page<RunStatus> second = cancelled.page(2, first.next().orElseThrow());
      assertEquals(List.of(2, 1), List.of(first.rows().size(), second.rows().size()));
      RunStatus later = workflows.runs().page(1).rows().get(0);
      assertEquals(RunStatus.TaskState.DELAYED, later.tasks().get(0).state());
    }
  }
}
