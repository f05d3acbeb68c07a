"""Delta and Iceberg tables with random histories. This runs in a process whose JVM has both connectors."""

import random
from pathlib import Path

import numpy as np
from reference import assert_same, expected_arrays
from scanning import check
from support import routes

from tensorspan import bridge

EXTENSIONS = [
    "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions",
    "io.delta.sql.DeltaSparkSessionExtension",
]
VALUES = {
    "int": "int(hash(id, {salt}) % 50)",
    "bigint": "xxhash64(id, {salt})",
    "float": "float(id / {salt})",
    "double": "id / {salt}",
    "string": "concat('é/ =%', hash(id, {salt}) % 2)",
    "date": "date_from_unix_date(int(id % 3))",
    "timestamp": "timestamp_micros(id * {salt} * 999983)",
    "decimal(6,2)": "CAST(id / {salt} AS decimal(6, 2))",
    "array<int>": "transform(sequence(0, id % 4), i -> int(nullif(i, 2)))",
    "map<string,int>": "map(string(id), {salt})",
}
WIDER = {"int": "bigint", "float": "double"}


def lake_settings(folder):
    return {
        "spark.sql.extensions": ",".join(EXTENSIONS),
        "spark.sql.catalog.lake": "org.apache.iceberg.spark.SparkCatalog",
        "spark.sql.catalog.lake.type": "hadoop",
        "spark.sql.catalog.lake.warehouse": f"{folder}/ice berg",
        "spark.sql.catalog.memory": "org.apache.iceberg.spark.SparkCatalog",
        "spark.sql.catalog.memory.catalog-impl": "org.apache.iceberg.inmemory.InMemoryCatalog",
        "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
        "spark.sql.warehouse.dir": f"{folder}/del ta",
        "spark.databricks.delta.properties.defaults.enableDeletionVectors": "true",
        "spark.databricks.delta.snapshotPartitions": "1",
    }


def by_id(arrays):
    order = np.argsort(arrays["id"])
    return {name: values[order] for name, values in arrays.items()}


def check_every_route(frame, *, is_ordered, folder=None):
    """Iceberg orders its files anew for each plan, so its rows are compared by id."""
    expected = expected_arrays(frame.schema, frame.collect())
    arranged = (lambda arrays: arrays) if is_ordered else by_id
    assert bridge.explain(frame).route == "scan", bridge.explain(frame).reason
    for route in ("scan", "bulk", "arrow"):
        with routes(frame.sparkSession, route):
            assert_same(arranged(bridge.to_numpy(frame, fill=0, pad=0)), arranged(expected))
            if folder and route != "arrow":
                dataset = bridge.materialize(frame, folder, fill=0, pad=0, overwrite=True)
                assert_same(arranged(dataset[:]), arranged(expected))


class History:
    """A table, and the changes that both formats have. `columns` and `fields` have the types that can change."""

    def __init__(self, spark, seed):
        self.spark = spark
        self.seed = seed
        self.random = random.Random(seed)
        self.columns = {f"c{index}": type for index, type in enumerate(VALUES)}
        self.fields = {"a": "int", "b": "string"}  # those of the struct `info`
        self.keys = {"c4"}  # columns that the table has been partitioned by, which can't change
        self.next_id = 0
        self.log = []

    def run(self, folder):
        """Make each kind of change once, in a random order, and check the table on the way and in its past."""
        self.create()
        changes = [self.insert, self.delete, self.update, self.merge, self.add, self.drop, self.rename, self.widen]
        changes += [self.repartition, self.compact]
        self.random.shuffle(changes)
        try:
            for step, change in enumerate(changes):
                change()
                if step % 4 == 3:
                    self.check(self.spark.table(self.name))
                    past = self.version()
            self.insert()
            self.delete()
            table = self.spark.table(self.name)
            self.check(table, folder)
            self.check(table.where("c4 IS NOT NULL AND id > 40").drop("c4"))
            self.check(self.spark.sql(f"SELECT * FROM {self.name} VERSION AS OF {past}"))
        except Exception as error:
            raise AssertionError("\n".join(self.log)) from error

    def check(self, frame, folder=None):
        check_every_route(frame, is_ordered=self.is_ordered, folder=folder)

    def sql(self, text):
        self.log.append(text[:120])
        return self.spark.sql(text.replace("$table", self.name))

    def value(self, type):
        salt = self.random.randint(1, 99)
        return f"IF(hash(id, {salt}) % 5 = 0, NULL, {VALUES[type].format(salt=salt)})"

    def rows(self, overlap=0):
        """Return a query for new rows in the table's present schema. The first `overlap` have ids that were used."""
        start = self.next_id - overlap
        self.next_id += self.random.randint(100, 300)
        fields = ", ".join(f"'{name}', {self.value(type)}" for name, type in self.fields.items())
        values = {name: self.value(type) for name, type in self.columns.items()}
        values = {"id": "id", "info": f"IF(id % 9 = 0, NULL, named_struct({fields}))"} | values
        selected = ", ".join(f"{value} AS {name}" for name, value in values.items())
        return f"SELECT {selected} FROM range({start}, {self.next_id}, 1, 1)"

    def pick(self, types=VALUES):
        return self.random.choice(
            [name for name, type in self.columns.items() if type in types and name not in self.keys]
        )

    def insert(self):
        self.sql(f"INSERT INTO $table {self.rows()}")

    def delete(self):
        start = self.random.randrange(self.next_id)
        self.sql(f"DELETE FROM $table WHERE hash(id, {start}) % 7 = 0 OR id BETWEEN {start} AND {start + 30}")

    def update(self):
        name = self.pick()
        self.sql(f"UPDATE $table SET {name} = {self.value(self.columns[name])} WHERE id % 5 = 1")

    def merge(self):
        self.sql(
            f"MERGE INTO $table t USING ({self.rows(overlap=40)}) s ON t.id = s.id WHEN MATCHED AND s.id % 2 = 0 "
            "THEN DELETE WHEN MATCHED THEN UPDATE SET * WHEN NOT MATCHED THEN INSERT *"
        )

    def add(self):
        self.columns["added"] = self.random.choice(list(VALUES))
        self.fields["added"] = self.random.choice(list(VALUES))
        self.sql(f"ALTER TABLE $table ADD COLUMNS (added {self.columns['added']}, info.added {self.fields['added']})")

    def drop(self):
        """A new column of the same name must not show the old one's values."""
        name = self.pick(set(VALUES) - set(WIDER))
        self.sql(f"ALTER TABLE $table DROP COLUMN {name}")
        self.columns[name] = self.columns.pop(name)
        self.sql(f"ALTER TABLE $table ADD COLUMN {name} {self.columns[name]}")

    def rename(self):
        name = self.pick()
        self.sql(f"ALTER TABLE $table RENAME COLUMN {name} TO renamed")
        self.sql("ALTER TABLE $table RENAME COLUMN info.a TO z")
        self.columns = {"renamed" if old == name else old: type for old, type in self.columns.items()}
        self.fields = {"z" if old == "a" else old: type for old, type in self.fields.items()}

    def widen(self):
        name = self.pick(WIDER)
        self.columns[name] = WIDER[self.columns[name]]
        self.sql(f"ALTER TABLE $table ALTER COLUMN {name} TYPE {self.columns[name]}")


class DeltaHistory(History):
    is_ordered = True

    def create(self):
        self.name = f"history_{self.seed}"
        properties = {"delta.columnMapping.mode": ["name", "id"][self.seed % 2]}
        if self.spark.version >= "4":
            properties["delta.enableTypeWidening"] = "true"
        self.properties = ", ".join(f"'{name}' = '{value}'" for name, value in properties.items())
        self.sql(f"CREATE TABLE $table USING delta PARTITIONED BY (c4) TBLPROPERTIES ({self.properties}) {self.rows()}")

    def widen(self):
        if self.spark.version >= "4":
            super().widen()

    def repartition(self):
        """Delta changes its partitioning only by replacing the table."""
        self.sql(f"REPLACE TABLE $table USING delta TBLPROPERTIES ({self.properties}) SELECT * FROM $table")

    def compact(self):
        self.sql("OPTIMIZE $table")

    def version(self):
        return self.sql("DESCRIBE HISTORY $table LIMIT 1").head().version


class IcebergHistory(History):
    is_ordered = False

    def create(self):
        """Format 2 has files of position deletes, and format 3 deletion vectors. Files have many small row groups."""
        self.name = f"lake.history_{self.seed}"
        properties = {f"write.{change}.mode": "merge-on-read" for change in ("delete", "update", "merge")}
        properties |= {"format-version": 2 + self.seed % 2, "write.delete.granularity": "partition"}
        properties |= {"write.parquet.row-group-size-bytes": 1000, "write.parquet.row-group-check-min-record-count": 20}
        properties |= {"read.split.target-size": 8000}
        listed = ", ".join(f"'{name}' = '{value}'" for name, value in properties.items())
        self.sql(f"CREATE TABLE $table USING iceberg PARTITIONED BY (c4) TBLPROPERTIES ({listed}) {self.rows()}")

    def repartition(self):
        field = self.random.choice(["bucket(2, id)", "truncate(200, id)"])
        self.sql(f"ALTER TABLE $table REPLACE PARTITION FIELD c4 WITH {field}")

    def compact(self):
        self.sql(f"CALL lake.system.rewrite_data_files(table => '{self.name}', options => map('rewrite-all', 'true'))")

    def version(self):
        return self.sql("SELECT snapshot_id FROM $table.refs WHERE name = 'main'").head()[0]


def check_odd_iceberg_tables(spark, folder):
    spark.sql("CREATE TABLE lake.odd (id bigint, part int) USING iceberg PARTITIONED BY (part)")
    check(spark.table("lake.odd"), "bulk", "no file to read")

    # A file that was written without Iceberg has neither the partition column nor field ids.
    spark.sql("INSERT INTO lake.odd VALUES (1, 7), (2, NULL)")
    check_every_route(spark.table("lake.odd"), is_ordered=False)
    check(spark.table("lake.odd").where("part = 7").select("id", "_pos"), "bulk", "_metadata")
    check(spark.table("lake.odd.snapshots").select("operation"), "bulk", "tables of metadata")
    spark.range(5, 9, 1, 1).write.parquet(f"{folder}/imported/part=3")
    spark.sql(f"CALL lake.system.add_files(table => 'odd', source_table => '`parquet`.`{folder}/imported`')")
    check(spark.table("lake.odd").where("part = 3"), "bulk", "has no field ids")

    spark.sql("CREATE TABLE lake.orc USING iceberg TBLPROPERTIES ('write.format.default' = 'orc') SELECT 1 AS id")
    check(spark.table("lake.orc"), "bulk", "format ORC")

    # Like S3FileIO, this catalog's FileIO has files that neither pyarrow nor Hadoop can open.
    spark.sql("CREATE NAMESPACE memory.own")
    on_read = "TBLPROPERTIES ('write.delete.mode' = 'merge-on-read')"
    spark.sql(f"CREATE TABLE memory.own.io USING iceberg {on_read} SELECT id FROM range(0, 50, 1, 1)")
    spark.sql("DELETE FROM memory.own.io WHERE id % 9 = 0")
    assert len(check(spark.table("memory.own.io"), "scan", "the table's own FileIO")) == 44


def check_odd_delta_tables(spark, folder):
    """The deleted rows fill all three kinds of container in a Roaring bitmap: a bitset, runs and an array."""
    spark.range(0, 200_000, 1, 1).selectExpr("id", "float(id) AS x").write.format("delta").saveAsTable("odd")
    spark.sql("DELETE FROM odd WHERE id < 60000 AND hash(id) % 3 = 0 OR id BETWEEN 70000 AND 140000 OR id = 199999")
    table = spark.table("odd")
    kept = np.array([row.id for row in table.collect()])
    assert 100_000 < len(kept) < 120_000
    check(table.where("x > 139990 AND x < 140020"), "bulk", "columnar batches")
    with routes(spark, "scan"):
        np.testing.assert_array_equal(bridge.to_numpy(table)["id"], kept)
        doubled = bridge.map_batches(table, lambda batch: 2 * batch["x"], ["x"], returns="y float")
    assert tuple(doubled.selectExpr("sum(y)", "count_if(y != 2 * id)").head()) == (2 * kept.sum(), 0)
    check(table.where("id < 9").select("id", "_metadata.file_name"), "bulk", "_metadata")

    spark.range(3).write.parquet(f"{folder}/plain")
    check(spark.read.parquet(f"{folder}/plain"), "scan")

    (vector,) = Path(folder).glob("del ta/odd/deletion_vector_*")
    damaged = bytearray(vector.read_bytes())
    damaged[100] ^= 1
    vector.write_bytes(damaged)
    assert "doesn't match its checksum" in bridge.explain(table).reason
