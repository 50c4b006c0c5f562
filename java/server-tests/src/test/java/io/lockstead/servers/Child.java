package io.lockstead.servers;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.assertj.core.api.Assertions.assertThat;
import static org.junit.jupiter.api.Assumptions.assumeTrue;

import java.io.BufferedReader;
import java.io.File;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.regex.Pattern;

/** A process that a test talks to in lines, and that ends when its input does. */
final class Child implements AutoCloseable {
  /** The input of this process, if it is itself a child. */
  static final BufferedReader INPUT = new BufferedReader(new InputStreamReader(System.in, UTF_8));

  private final Process process;

  private Child(List<String> command, Map<String, String> environment) throws IOException {
    ProcessBuilder builder = new ProcessBuilder(command);
    builder.environment().putAll(environment);
    process = builder.redirectError(ProcessBuilder.Redirect.INHERIT).start();
  }

  /** A server of the Rust test kit. Without what it needs, the test is skipped, or fails in CI. */
  static Child server(String kind, String... programs) throws IOException {
    String launcher = System.getProperty("lockstead.testServer");
    assumeTrue(launcher != null, "it needs the servers that scripts/test provides");
    for (String program : programs) {
      boolean isThere =
          Pattern.compile(File.pathSeparator)
              .splitAsStream(System.getenv("PATH"))
              .anyMatch(folder -> Files.isExecutable(Path.of(folder, program)));
      assumeTrue(isThere || System.getenv("CI") != null, "it needs " + program);
    }
    return new Child(List.of(launcher, kind), Map.of());
  }

  static Child jvm(Class<?> main, Map<String, String> environment, String... arguments)
      throws IOException {
    String java = Path.of(System.getProperty("java.home"), "bin", "java").toString();
    List<String> command = new ArrayList<>(List.of(java, "-XX:TieredStopAtLevel=1"));
    command.add("-Dorg.slf4j.simpleLogger.defaultLogLevel=error");
    command.addAll(List.of("-cp", System.getProperty("java.class.path"), main.getName()));
    command.addAll(List.of(arguments));
    return new Child(command, environment);
  }

  String readLine() throws IOException {
    String line = process.inputReader(UTF_8).readLine();
    assertThat(line).as("the child's next line").isNotNull();
    return line;
  }

  String ask(String line) throws IOException {
    process.outputWriter(UTF_8).append(line).append('\n').flush();
    return readLine();
  }

  void signal(String name) throws IOException, InterruptedException {
    String command = "kill -" + name + " " + process.pid();
    assertThat(new ProcessBuilder("sh", "-c", command).start().waitFor()).isZero();
  }

  @Override
  public void close() throws IOException {
    process.outputWriter(UTF_8).close();
    process.onExit().join();
  }
}
