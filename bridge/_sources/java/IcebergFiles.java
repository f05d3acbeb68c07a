package tensorspan;

import java.io.InputStream;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.Iterator;
import java.util.List;
import java.util.Map;
import org.apache.hadoop.conf.Configurable;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.Path;
import org.apache.spark.sql.execution.datasources.v2.BatchScanExec;
import org.apache.spark.sql.types.Decimal;
import org.apache.spark.unsafe.types.UTF8String;

/** The files of an Iceberg table, from the scan tasks that Iceberg has planned for Spark. */
public final class IcebergFiles implements TableFiles {
    public static final String SCAN = "org.apache.iceberg.spark.source.SparkBatchQueryScan";
    private static final String HADOOP_IO = "org.apache.iceberg.hadoop.HadoopFileIO";
    private static final String OWN_IO = "iceberg:";  // comes before a location that only the table's FileIO can open

    private final BatchScanExec scan;
    private final Object io;
    private Object schema;  // Iceberg's schema of the columns to read, or null if there is no task

    public IcebergFiles(BatchScanExec scan) throws Throwable {
        this.scan = scan;
        boolean isGrouped = ((scala.Option) Reflection.call(scan, "keyGroupedPartitioning")).isDefined();
        if (isGrouped || !list(scan, "runtimeFilters").isEmpty()) {
            throw new Declined("Spark groups or filters Iceberg's tasks while the query runs");
        }
        io = Reflection.call(Reflection.call(scan.table(), "table"), "io");
    }

    public void describe(Map step) throws Throwable {
        List planned = list(scan, "inputPartitions");
        if (planned.isEmpty()) {
            throw new Declined("Iceberg has no file to read");
        }
        schema = Reflection.call(planned.get(0), "expectedSchema");
        step.put("format", SCAN);
        step.put("schema", scan.schema().json());
        step.put("storedSchema", Reflection.call(Reflection.load(io, "org.apache.iceberg.SchemaParser"), "toJson", schema));
    }

    public List partitions() throws Throwable {
        List partitions = new ArrayList();
        Iterator planned = list(scan, "inputPartitions").iterator();
        while (planned.hasNext()) {
            List splits = new ArrayList();
            Object group = Reflection.call(planned.next(), "taskGroup");
            Iterator tasks = ((Iterable) Reflection.call(group, "tasks")).iterator();
            while (tasks.hasNext()) {
                splits.add(split(tasks.next()));
            }
            partitions.add(splits);
        }
        return partitions;
    }

    public Configuration hadoopSettings() {
        return ((Configurable) io).getConf();
    }

    public InputStream open(String uri) throws Throwable {
        if (!uri.startsWith(OWN_IO)) {
            return HadoopFiles.open(uri, hadoopSettings());
        }
        return (InputStream) Reflection.call(inputFile(uri), "newStream");
    }

    public long size(String uri) throws Throwable {
        if (!uri.startsWith(OWN_IO)) {
            return HadoopFiles.size(uri, hadoopSettings());
        }
        return ((Long) Reflection.call(inputFile(uri), "getLength")).longValue();
    }

    private Object inputFile(String uri) throws Throwable {
        Class fileIo = Reflection.load(io, "org.apache.iceberg.io.FileIO");
        Object[] location = {uri.substring(OWN_IO.length())};
        return fileIo.getMethod("newInputFile", new Class[] {String.class}).invoke(io, location);
    }

    private Object[] split(Object task) throws Throwable {
        if (Boolean.TRUE.equals(Reflection.call(task, "isDataTask"))) {
            throw new Declined("the table is one of Iceberg's tables of metadata");
        }
        Object file = Reflection.call(task, "file");
        checkFormat(file, "PARQUET");
        List deletes = new ArrayList();
        Iterator deleteFiles = ((List) Reflection.call(task, "deletes")).iterator();
        while (deleteFiles.hasNext()) {
            deletes.add(delete(deleteFiles.next(), file));
        }
        return new Object[] {
            uriOf(file),
            Reflection.call(task, "start"),
            Reflection.call(task, "length"),
            Reflection.call(file, "fileSizeInBytes"),
            constants(task, file),
            deletes
        };
    }

    private Object[] delete(Object deleteFile, Object dataFile) throws Throwable {
        if (!Reflection.call(deleteFile, "content").toString().equals("POSITION_DELETES")) {
            throw new Declined("the table has equality deletes");
        }
        if (Reflection.call(deleteFile, "format").toString().equals("PUFFIN")) {
            checkFormat(deleteFile, "PUFFIN");
            return new Object[] {"vector", uriOf(deleteFile), Reflection.call(deleteFile, "contentOffset")};
        }
        checkFormat(deleteFile, "PARQUET");
        return new Object[] {"positions", uriOf(deleteFile), locationOf(dataFile)};
    }

    /** Returns the values of the columns that the file is partitioned by as they are. Iceberg never reads those. */
    private List constants(Object task, Object file) throws Throwable {
        List columns = (List) Reflection.call(schema, "columns");
        List fields = (List) Reflection.call(Reflection.call(task, "spec"), "fields");
        List constants = new ArrayList();
        for (int i = 0; i < fields.size(); i++) {
            if (!Boolean.TRUE.equals(Reflection.call(Reflection.call(fields.get(i), "transform"), "isIdentity"))) {
                continue;
            }
            Object id = Reflection.call(fields.get(i), "sourceId");
            Object value = Reflection.call(Reflection.call(file, "partition"), "get", i, Object.class);
            for (int index = 0; index < columns.size(); index++) {
                if (Reflection.call(columns.get(index), "fieldId").equals(id)) {
                    constants.add(new Object[] {index, PlanDescriber.value(asSparkValue(value))});
                }
            }
        }
        return constants;
    }

    /** Calls a method that varies among Spark's versions. Linking to it would keep all classes from compiling. */
    private static List list(Object target, String method) throws Throwable {
        return Scala.list((scala.collection.Seq) Reflection.call(target, method));
    }

    private static Object asSparkValue(Object value) {
        if (value instanceof CharSequence) {
            return UTF8String.fromString(value.toString());
        }
        if (value instanceof java.math.BigDecimal) {
            return Decimal.apply((java.math.BigDecimal) value);
        }
        if (value instanceof ByteBuffer) {
            ByteBuffer buffer = (ByteBuffer) ((ByteBuffer) value).duplicate();
            byte[] bytes = new byte[buffer.remaining()];
            buffer.get(bytes);
            return bytes;
        }
        return value;
    }

    /** Resolves a file's location as Hadoop does. Another FileIO has settings of its own for all but local files. */
    private String uriOf(Object file) throws Throwable {
        String location = locationOf(file);
        boolean isLocal = (location.startsWith("file:") || location.startsWith("/")) && io instanceof Configurable;
        if (!isLocal && !io.getClass().getName().equals(HADOOP_IO)) {
            return OWN_IO + location;
        }
        Path path = new Path(location);
        if (path.toUri().getScheme() == null) {
            path = path.getFileSystem(hadoopSettings()).makeQualified(path);
        }
        return path.toUri().toString();
    }

    private static String locationOf(Object file) throws Throwable {
        boolean hasLocation = Reflection.methodOrNull(file, "location", 0) != null;  // from Iceberg 1.7
        return Reflection.call(file, hasLocation ? "location" : "path").toString();
    }

    private static void checkFormat(Object file, String expected) throws Throwable {
        String format = Reflection.call(file, "format").toString();
        if (!format.equals(expected)) {
            throw new Declined("the table has files in the format " + format);
        }
        if (Reflection.call(file, "keyMetadata") != null) {
            throw new Declined("the table is encrypted");
        }
    }
}
