package tensorspan;

import java.io.InputStream;
import java.util.ArrayList;
import java.util.Iterator;
import java.util.List;
import java.util.Map;
import org.apache.hadoop.conf.Configuration;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.sql.execution.FileSourceScanExec;
import org.apache.spark.sql.execution.datasources.FilePartition;
import org.apache.spark.sql.execution.datasources.FileScanRDD;
import org.apache.spark.sql.execution.datasources.HadoopFsRelation;
import org.apache.spark.sql.execution.datasources.PartitionedFile;
import org.apache.spark.sql.execution.datasources.parquet.ParquetOptions;
import org.apache.spark.sql.internal.SQLConf;
import org.apache.spark.sql.types.StructField;
import org.apache.spark.sql.types.StructType;

/** The files that one of Spark's own file formats reads. */
public class FileSourceFiles implements TableFiles {
    protected final FileSourceScanExec scan;
    private Configuration hadoopSettings;

    public FileSourceFiles(FileSourceScanExec scan) {
        this.scan = scan;
    }

    public void describe(Map step) throws Throwable {
        HadoopFsRelation relation = scan.relation();
        SQLConf settings = relation.sparkSession().sessionState().conf();
        ParquetOptions options = new ParquetOptions(relation.options(), settings);
        step.put("format", relation.fileFormat().getClass().getName());
        step.put("index", relation.location().getClass().getName());
        step.put("schema", scan.requiredSchema().json());
        step.put("storedSchema", storedSchema().json());
        step.put("partitionSchema", relation.partitionSchema().json());
        step.put("columns", relation.dataSchema().fieldNames());
        step.put("ignoresBadFiles", options.ignoreCorruptFiles() || options.ignoreMissingFiles());
        step.put("datetimeRebase", options.datetimeRebaseModeInRead());
        step.put("int96Rebase", options.int96RebaseModeInRead());
        step.put("int96Conversion", settings.isParquetINT96TimestampConversion());
        step.put("fieldIds", settings.parquetFieldIdReadEnabled());
        step.put("caseSensitive", settings.caseSensitiveAnalysis());
    }

    public List partitions() throws Throwable {
        List partitions = new ArrayList();
        Iterator planned = Scala.list(((FileScanRDD) scan.inputRDD()).filePartitions()).iterator();
        while (planned.hasNext()) {
            PartitionedFile[] files = ((FilePartition) planned.next()).files();
            List splits = new ArrayList();
            for (int i = 0; i < files.length; i++) {
                PartitionedFile file = files[i];
                splits.add(new Object[] {
                    file.urlEncodedPath(), file.start(), file.length(), file.fileSize(), constants(file), deletes(file)
                });
            }
            partitions.add(splits);
        }
        return partitions;
    }

    public synchronized Configuration hadoopSettings() {
        if (hadoopSettings == null) {
            HadoopFsRelation relation = scan.relation();
            hadoopSettings = relation.sparkSession().sessionState().newHadoopConfWithOptions(relation.options());
        }
        return hadoopSettings;
    }

    public InputStream open(String uri) throws Throwable {
        return HadoopFiles.open(uri, hadoopSettings());
    }

    public long size(String uri) throws Throwable {
        return HadoopFiles.size(uri, hadoopSettings());
    }

    /** Returns the columns to read, with the names and ids that they have in the files. */
    protected StructType storedSchema() throws Throwable {
        return scan.requiredSchema();
    }

    protected List deletes(PartitionedFile file) throws Throwable {
        return new ArrayList();
    }

    /** Returns the values of the partition columns, which follow the stored ones in the scan's output. */
    private List constants(PartitionedFile file) {
        StructField[] fields = scan.relation().partitionSchema().fields();
        InternalRow row = file.partitionValues();
        List constants = new ArrayList();
        for (int i = 0; i < fields.length; i++) {
            Object value = row.isNullAt(i) ? null : row.get(i, fields[i].dataType());
            constants.add(new Object[] {scan.requiredSchema().length() + i, PlanDescriber.value(value)});
        }
        return constants;
    }
}
