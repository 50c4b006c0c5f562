package io.lockstead.servers;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatThrownBy;

import io.lockstead.Documents;
import io.lockstead.Graph;
import io.lockstead.Guard;
import io.lockstead.LockLostException;
import io.lockstead.Service;
import io.lockstead.Store;
import io.lockstead.Task;
import java.util.Optional;
import org.junit.jupiter.api.Test;

/** One program on the stores that need a server. */
class EveryStoreTest {
  record Dataset(String team, int size) {}

  @Test
  void onMongoDb() throws Exception {
    try (Child server = Child.server("mongodb", "mongod")) {
      use(server.readLine());
    }
  }

  @Test
  void onSimulatedCouchbase() throws Exception {
    try (Child server = Child.server("couchbase")) {
      use(server.readLine());
    }
  }

  private static void use(String url) {
    try (Store store = Store.open(url)) {
      Service catalog = store.service("catalog");
      Documents datasets = catalog.collection("datasets");
      Documents stale;
      try (Guard guard = catalog.lock("quota/maps").acquire()) {
        Optional<Dataset> found = datasets.get("tiles", Dataset.class);
        assertThat(found).isEmpty();
        stale = datasets.fenced(guard);
        stale.upsert("tiles", new Dataset("maps\0\uD83D\uDDFA", 3));
      }
      assertThatThrownBy(() -> stale.delete("tiles")).isInstanceOf(LockLostException.class);
      catalog
          .transaction()
          .on(datasets, "roads")
          .run(tx -> tx.put(datasets, "roads", new Dataset("maps", 4)));
      assertThat(datasets.where("size > 2 ORDER BY size").list(Dataset.class))
          .containsExactly(new Dataset("maps\0\uD83D\uDDFA", 3), new Dataset("maps", 4));

      catalog
          .workflows()
          .worker()
          .handle("double", 1, Integer.class, (attempt, n) -> 2 * n)
          .start();
      var run = catalog.workflows().submit(Graph.of(Task.of("a", "double").input(21)));
      run.await();
      assertThat(run.result("a", Integer.class)).contains(42);
    }
  }
}
