package io.lockstead;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatThrownBy;

import java.util.Map;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;

class MutationTest extends WithStore {
  @BeforeEach
  void fill() {
    Documents items = service.collection("items");
    Batch batch = service.batch();
    for (int key = 0; key < 600; key++) {
      batch = batch.insert(items, key, Map.of("n", 1));
    }
    batch.commit();
  }

  private long total() {
    return service.query("SELECT RAW SUM(n) FROM items").first(Long.class).orElse(0L);
  }

  @Test
  void changesMatchesAndReturnsRows() {
    Mutation raise = service.mutate("UPDATE items SET n = $n WHERE META().id < $1", 2);
    assertThat(raise.bind("n", 5).run()).isEqualTo(new Progress(2, 2));
    assertThat(raise.bind("n", 5).run()).isEqualTo(new Progress(0, 2));
    assertThat(total()).isEqualTo(608);
    assertThat(service.mutate("DELETE FROM items RETURNING RAW n").list(Integer.class))
        .hasSize(600)
        .startsWith(5, 5, 1);
    assertThat(total()).isZero();
    assertThatThrownBy(() -> service.query("DELETE FROM items").count())
        .hasMessageContaining("use `mutate`");
  }

  @Test
  void saysHowFarItGotWhenItsLockIsLostOrItsThreadInterrupted() {
    Mutation raise = service.mutate("UPDATE items SET n = n + 1");
    Guard guard = service.lock("backfill").acquire();
    assertThatThrownBy(() -> raise.fenced(guard).onProgress(progress -> guard.close()).run())
        .isInstanceOf(LockLostException.class)
        .hasMessageContaining("stopped after changing 500 documents");
    assertThatThrownBy(() -> raise.onProgress(progress -> Thread.currentThread().interrupt()).run())
        .isInstanceOf(WaitInterruptedException.class)
        .hasMessageContaining("stopped after changing 500 documents");
    assertThat(Thread.interrupted()).isTrue();
    assertThat(total()).isEqualTo(1600);
  }
}
