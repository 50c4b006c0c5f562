package io.lockstead.servers;

import static org.assertj.core.api.Assertions.assertThat;

import java.io.ByteArrayOutputStream;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.regex.Pattern;
import java.util.stream.Collectors;
import javax.tools.ToolProvider;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/**
 * The manual's Java examples compile as they are written, in a method that declares no exception.
 */
class ManualTest {
  private static final Pattern EXAMPLE = Pattern.compile("```java\n(.*?)```", Pattern.DOTALL);

  private static final String SURROUNDINGS =
      """
      IMPORTS
      import com.fasterxml.jackson.databind.JsonNode;
      import com.mongodb.client.*;
      import io.lockstead.*;
      import java.time.Duration;
      import java.util.*;
      import org.apache.curator.framework.CuratorFramework;
      import org.apache.curator.framework.recipes.locks.*;
      import org.bson.Document;

      class Example {
        record Dataset(String team, int size) {}

        Service catalog;
        Documents datasets;
        MongoClient mongoClient;
        MongoCollection<Document> ledger;
        CuratorFramework curator;

        void run() {
          STATEMENTS
        }
      }
      """;

  @ParameterizedTest
  @ValueSource(strings = {"../../README.md", "../../docs/java.md"})
  void examplesCompile(String page, @TempDir Path folder) throws Exception {
    List<String> examples =
        EXAMPLE
            .matcher(Files.readString(Path.of(page)))
            .results()
            .map(one -> one.group(1))
            .toList();
    assertThat(examples).isNotEmpty();
    for (String example : examples) {
      Map<Boolean, String> byIsImport =
          example
              .lines()
              .collect(
                  Collectors.partitioningBy(
                      line -> line.startsWith("import "), Collectors.joining("\n")));
      String source =
          SURROUNDINGS
              .replace("IMPORTS", byIsImport.get(true))
              .replace("STATEMENTS", byIsImport.get(false));
      Path file = Files.writeString(folder.resolve("Example.java"), source);
      ByteArrayOutputStream errors = new ByteArrayOutputStream();
      String classPath = System.getProperty("java.class.path");
      int status =
          ToolProvider.getSystemJavaCompiler()
              .run(null, null, errors, "-cp", classPath, file.toString());
      assertThat(status).as(errors.toString(StandardCharsets.UTF_8)).isZero();
    }
  }
}
