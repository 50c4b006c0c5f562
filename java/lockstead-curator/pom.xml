<?xml version="1.0" encoding="UTF-8"?>
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>

  <parent>
    <groupId>io.lockstead</groupId>
    <artifactId>lockstead-parent</artifactId>
    <version>0.1.0</version>
  </parent>
  <artifactId>lockstead-curator</artifactId>
  <description>Lockstead's locks behind Curator's interface, and a bridge for moving to them</description>

  <dependencies>
    <dependency>
      <groupId>io.lockstead</groupId>
      <artifactId>lockstead</artifactId>
      <version>${project.version}</version>
    </dependency>
    <dependency>
      <groupId>org.apache.curator</groupId>
      <artifactId>curator-recipes</artifactId>
      <version>${curator.version}</version>
    </dependency>
  </dependencies>
</project>
