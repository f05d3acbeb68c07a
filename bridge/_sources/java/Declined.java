package tensorspan;

/** Says, in a phrase for users, why the route `scan` can't read a table. */
public final class Declined extends RuntimeException {
    private static final long serialVersionUID = 1L;

    public Declined(String reason) {
        super(reason);
    }
}
