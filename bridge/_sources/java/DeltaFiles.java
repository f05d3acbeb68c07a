package tensorspan;

import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import org.apache.hadoop.fs.Path;
import org.apache.spark.sql.execution.FileSourceScanExec;
import org.apache.spark.sql.execution.datasources.PartitionedFile;
import org.apache.spark.sql.types.StructType;
import scala.Option;

/** The files of a Delta table. Delta's own classes map its columns, and say where its deletion vectors are. */
public final class DeltaFiles extends FileSourceFiles {
    public static final String FORMAT = "org.apache.spark.sql.delta.DeltaParquetFileFormat";
    private static final String DESCRIPTOR = "org.apache.spark.sql.delta.actions.DeletionVectorDescriptor";

    private final Object format;
    private final Option tablePath;  // defined only if the scan applies deletion vectors

    public DeltaFiles(FileSourceScanExec scan) throws Throwable {
        super(scan);
        format = scan.relation().fileFormat();
        tablePath = (Option) Reflection.call(format, "tablePath");
    }

    public void describe(Map step) throws Throwable {
        super.describe(step);
        step.put("hasDeletionVectors", tablePath.isDefined());
    }

    protected StructType storedSchema() throws Throwable {
        return (StructType) Reflection.call(format, "prepareSchemaForRead", scan.requiredSchema());
    }

    protected List deletes(PartitionedFile file) throws Throwable {
        List deletes = new ArrayList();
        Object vector = tablePath.isDefined() ? deletionVectorOf(file) : null;
        if (vector == null || Boolean.TRUE.equals(Reflection.call(vector, "isEmpty"))) {
            return deletes;
        }
        if (Boolean.TRUE.equals(Reflection.call(vector, "isInline"))) {
            deletes.add(new Object[] {"inline", null, Reflection.call(vector, "inlineData")});
            return deletes;
        }
        Path path = (Path) Reflection.call(vector, "absolutePath", new Path((String) tablePath.get()));
        Option offset = (Option) Reflection.call(vector, "offset");
        deletes.add(new Object[] {"vector", path.toUri().toString(), offset.isEmpty() ? (Object) 0 : offset.get()});
        return deletes;
    }

    /** Returns the descriptor of a file's deletion vector, or null if it has none. */
    private Object deletionVectorOf(PartitionedFile file) throws Throwable {
        Option encoded = metadataOf(file, "FILE_ROW_INDEX_FILTER_ID_ENCODED");
        if (encoded.isEmpty()) {
            return null;
        }
        checkMarksDeletedRows(metadataOf(file, "FILE_ROW_INDEX_FILTER_TYPE").get());
        Object companion = Reflection.load(format, DESCRIPTOR + "$").getField("MODULE$").get(null);
        boolean isBase64 = Reflection.methodOrNull(companion, "deserializeFromBase64", 1) != null;  // from Delta 3.3
        return Reflection.call(companion, isBase64 ? "deserializeFromBase64" : "fromJson", encoded.get());
    }

    /** Asks Delta for the key, so that a version that keeps its vectors elsewhere fails and doesn't seem to have none. */
    private Option metadataOf(PartitionedFile file, String constant) throws Throwable {
        Object key = Reflection.call(format.getClass(), constant);
        return ((scala.collection.Map) file.otherConstantMetadataColumnValues()).get(key);
    }

    private static void checkMarksDeletedRows(Object filterType) {
        if (!filterType.toString().equals("IF_CONTAINED")) {
            throw new Declined("a deletion vector marks the rows to keep");
        }
    }
}
