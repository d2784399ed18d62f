package upgrade

import (
	"cmp"
	"context"
	"errors"

	"go.uber.org/zap"
)

// files are what the active process keeps in the state directory. Without them
// a successor would not find it, and would void the tokens that pods hold.
type files struct {
	Config
	lock              *Lock
	handover, control *Listener
	failure           string // the last one that was logged
}

var errLockTaken = errors.New("another process holds the lock")

// keep puts back what is missing. It reports false if it is too late for that,
// because another process has become active meanwhile.
func (f *files) keep(ctx context.Context) bool {
	if f.lock.InPlace() && f.handover.InPlace() && f.control.InPlace() && (f.Key == nil || f.Dir.HasKey(f.Key)) {
		return true
	}
	switch err := f.restore(); {
	case err == nil:
		f.failure = ""
		f.Logger.Warn("files of the state directory were deleted or replaced; put them back", zap.String("dir", string(f.Dir)))
	case errors.Is(err, errLockTaken):
		// A process that finds the ports taken lets go of the lock, and makes no socket.
		return f.control.InPlace() || !Taken(ctx, f.Dir)
	case err.Error() != f.failure:
		f.failure = err.Error()
		f.Logger.Error("cannot put back the files of the state directory; no upgrade can take over until this process is restarted",
			zap.String("dir", string(f.Dir)), zap.Error(err))
	}
	return true
}

// restore ends with the control socket, which tells others that all is there.
func (f *files) restore() error {
	if err := f.Dir.Prepare(); err != nil {
		return err
	}
	if held, err := f.lock.Try(); !held {
		return cmp.Or(err, errLockTaken)
	}
	if f.Key != nil {
		if err := f.Dir.RestoreKey(f.Key); err != nil {
			return err
		}
	}
	return errors.Join(f.handover.Restore(), f.control.Restore())
}
