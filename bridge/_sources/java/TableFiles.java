package tensorspan;

import java.io.InputStream;
import java.util.List;
import java.util.Map;
import org.apache.hadoop.conf.Configuration;

/** The files behind a plan's scan. A method throws `Declined` if only Spark can read them. */
public interface TableFiles {
    /** Adds the scan's columns and settings to its node of the plan. */
    void describe(Map step) throws Throwable;

    /**
     * Lists the splits of each partition, as [URI, start, length, file size, constants, deletes]. A constant is
     * [column index, value]. parquet/deletes.py describes the deletes.
     */
    List partitions() throws Throwable;

    Configuration hadoopSettings() throws Throwable;

    /** Opens a file of `partitions` as the table's own reader would. The stream has a method `seek`. */
    InputStream open(String uri) throws Throwable;

    long size(String uri) throws Throwable;
}
