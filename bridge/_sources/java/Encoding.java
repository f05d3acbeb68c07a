package tensorspan;

import java.util.Iterator;
import org.apache.spark.api.java.function.FlatMapFunction;

/** Turns a partition's rows into messages. */
public final class Encoding implements FlatMapFunction {
    private static final long serialVersionUID = 1L;

    private final String layout;
    private final long messageBytes;

    public Encoding(String layout, long messageBytes) {
        this.layout = layout;
        this.messageBytes = messageBytes;
    }

    public Iterator call(Object rows) {
        return of((Iterator) rows, Long.MAX_VALUE);
    }

    public Messages of(Iterator rows, long mostRows) {
        return new Messages(rows, layout, messageBytes, mostRows);
    }
}
