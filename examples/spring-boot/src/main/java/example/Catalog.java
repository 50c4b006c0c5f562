package example;

import io.lockstead.Attempt;
import io.lockstead.Background;
import io.lockstead.ConflictException;
import io.lockstead.Documents;
import io.lockstead.Graph;
import io.lockstead.Guard;
import io.lockstead.Service;
import io.lockstead.Task;
import io.lockstead.Term;
import java.util.Map;
import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.SpringBootApplication;
import org.springframework.context.annotation.Bean;
import org.springframework.http.HttpStatus;
import org.springframework.http.ResponseEntity;
import org.springframework.web.bind.annotation.ExceptionHandler;
import org.springframework.web.bind.annotation.GetMapping;
import org.springframework.web.bind.annotation.PathVariable;
import org.springframework.web.bind.annotation.PutMapping;
import org.springframework.web.bind.annotation.RestController;
import org.springframework.web.server.ResponseStatusException;

/** A catalogue in which each team may have three datasets, however many instances run. */
@SpringBootApplication
@RestController
public class Catalog {
  private static final int QUOTA = 3;

  record Dataset(String team, boolean indexed) {}

  private final Service catalog;
  private final Documents datasets;

  Catalog(Service catalog) {
    this.catalog = catalog;
    this.datasets = catalog.collection("datasets");
  }

  public static void main(String[] arguments) {
    SpringApplication.run(Catalog.class, arguments);
  }

  /** The store refuses the insert if the lock has passed on since the count. */
  @PutMapping("/teams/{team}/datasets/{name}")
  void add(@PathVariable String team, @PathVariable String name) {
    try (Guard guard = catalog.lock("quota/" + team).acquire()) {
      if (datasets.where("team = $1", team).count() >= QUOTA) {
        throw new ResponseStatusException(HttpStatus.FORBIDDEN, "the team's quota is used up");
      }
      datasets.fenced(guard).insert(name, new Dataset(team, false));
    }
    catalog.workflows().submit(Graph.of(Task.of("index", "index").input(name)));
  }

  @GetMapping("/datasets/{name}")
  ResponseEntity<Dataset> get(@PathVariable String name) {
    return ResponseEntity.of(datasets.get(name, Dataset.class));
  }

  @ExceptionHandler
  ResponseEntity<String> nameIsTaken(ConflictException conflict) {
    return ResponseEntity.status(HttpStatus.CONFLICT).body("that name is taken");
  }

  /** Every instance indexes datasets, four at a time. */
  @Bean
  Background indexer() {
    return catalog.workflows().worker().handle("index", 4, String.class, this::index).start();
  }

  private String index(Attempt attempt, String name) {
    var read = datasets.getStored(name, Dataset.class).orElseThrow();
    return datasets.fenced(attempt).save(read, new Dataset(read.value().team(), true)).revision();
  }

  /** One instance keeps the totals, until it is interrupted. */
  @Bean
  Background accountant() {
    return catalog.election("accountant").start(this::keepTotals);
  }

  private void keepTotals(Term term) throws InterruptedException {
    while (term.isHeld()) {
      catalog.collection("totals").fenced(term).upsert("all", Map.of("n", datasets.all().count()));
      Thread.sleep(10_000);
    }
  }
}
